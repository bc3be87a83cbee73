"""Settings from a recipe, the device and the training data. The user's overrides take precedence."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cpseg_fast._dispatch.torch_internals import has_avx512_bf16
from cpseg_fast.config import BUILTIN_BACKBONES, Config
from cpseg_fast.data.dataset import Dataset
from cpseg_fast.engine.training.appearance import sample_appearance
from cpseg_fast.engine.training.augmentation_rules import select_augmentation
from cpseg_fast.engine.training.encoder_recipe import (
    DEFAULT_ENCODER,
    fit_encoder_settings,
    needs_encoder,
    select_fuse_growth,
    select_long_side,
)
from cpseg_fast.engine.training.normalization import compute_normalization
from cpseg_fast.engine.training.resizing import ObjectSizes, compute_thicknesses, select_resizing
from cpseg_fast.models import get_model_class
from cpseg_fast.models.base import ObjectStatistics
from cpseg_fast.models.dense import DenseModel
from cpseg_fast.models.encoder import EncoderUnavailableError, download_encoder_weights

type Settings = dict[str, Any]

MAX_THICKNESS_SAMPLES = 10_000

# For small data sets, and far shorter training than in the papers.
SHARED_SETTINGS: Settings = {
    "schedule": "linear",
    "quality": "iou",
    "class_balance": 0.5,
    "max_candidates": 0,
    "mask_margin": 0.25,
    "offset_weight": 0.02,
    "fuse_growth": 0.08,
    "nms_threshold": 0.6,
}
RECIPES: dict[str, Settings] = {
    "small": {
        **SHARED_SETTINGS,
        "backbone": "small",
        "pretrained": False,
        "width": 48,
        "tower_depth": 2,
        "class_tower": False,
        "norm": "batch",
        "map_levels": 1,
        "map_depth": 0,
        "map_width": 32,
        "optimizer": "muon",
        "learning_rate": 0.01,
        "weight_decay": 0.05,
        "warmup_steps": 30,
        "clip_norm": 10.0,
        "checkpoint_seconds": 15.0,
    },
    "large": {
        **SHARED_SETTINGS,
        "width": 128,
        "map_width": 128,
        "optimizer": "adamw",
        "learning_rate": 2e-4,
        "weight_decay": 0.05,
        "warmup_steps": 200,
        "clip_norm": 10.0,
    },
}


def resolve_config(dataset: Dataset, device: torch.device, overrides: Settings) -> Config:
    """Return the complete configuration of a new run."""
    recipe = overrides.get("recipe", "small" if device.type == "cpu" else "large")
    model_class = get_model_class(overrides.get("model", Config.model))
    if overrides.get("encoder") and not issubclass(model_class, DenseModel):
        raise ValueError(f"the {overrides['model']} model cannot use an encoder")
    duration = get_duration_settings(overrides)
    settings: Settings = {
        "recipe": recipe,
        "precision": get_default_precision(device),
        "align_backbone": True,
    }
    settings |= model_class.DEFAULT_SETTINGS
    if recipe in RECIPES:
        fitted_settings, statistics = _fit_to_dataset(dataset, recipe, overrides)
        settings |= RECIPES[recipe] | fitted_settings
        settings |= model_class.fit_settings(Config(**settings | overrides | duration), statistics)
    else:
        settings |= model_class.PAPER_SETTINGS
    if "backbone" in overrides:
        settings["pretrained"] = overrides["backbone"] not in BUILTIN_BACKBONES
    config = Config(**settings | overrides | duration)
    if config.encoder and config.model == "contour" and "fuse_growth" not in overrides:
        config = replace(config, fuse_growth=select_fuse_growth(dataset, config))
    return replace(config, **compute_normalization(config, dataset) | overrides)


def resolve_available_config(dataset: Dataset, device: torch.device, overrides: Settings) -> Config:
    """Like `resolve_config`, but without a default encoder whose weights cannot be downloaded."""
    config = resolve_config(dataset, device, overrides)
    if config.encoder and "encoder" not in overrides:
        try:
            download_encoder_weights(config.encoder)
        except EncoderUnavailableError as error:
            print(f"Training without an encoder, which learns photographs much more slowly: {error}")
            return resolve_config(dataset, device, overrides | {"encoder": "", "backbone": "small"})
    return config


def get_duration_settings(overrides: Settings) -> Settings:
    """If `overrides` has `steps` or `minutes`, return both, with 0 for the one that it lacks."""
    names = ("steps", "minutes")
    return {name: overrides.get(name, 0) for name in names} if overrides.keys() & names else {}


def get_default_precision(device: torch.device) -> str:
    """Return a half-precision dtype if the hardware has instructions for one, or else float32."""
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    return "bfloat16" if device.type == "cpu" and has_avx512_bf16() else "float32"


def _fit_to_dataset(dataset: Dataset, recipe: str, overrides: Settings) -> tuple[Settings, ObjectStatistics]:
    """Return the settings that follow from the data for every model, and the statistics that they use."""
    is_object = ~dataset.crowd.numpy()
    boxes = dataset.polygons.boxes().numpy()[is_object]
    image_index, labels = dataset.image_index.numpy()[is_object], dataset.labels.numpy()[is_object]
    sample = np.flatnonzero(is_object)[:: math.ceil(len(boxes) / MAX_THICKNESS_SAMPLES)]
    sizes = ObjectSizes(
        lengths=(boxes[:, 2:] - boxes[:, :2]).max(1),
        labels=labels,
        image_sides=dataset.sizes.max(1)[image_index],
        thicknesses=compute_thicknesses(dataset.polygons[torch.from_numpy(sample)]),
    )
    appearance, encoder = sample_appearance(dataset), overrides.get("encoder")
    if encoder is None and _allows_default_encoder(overrides):
        encoder = DEFAULT_ENCODER if needs_encoder(sizes, appearance, recipe, overrides) else ""

    resizing = {name: overrides.get(name, 0) for name in ("scale", "short_side", "long_side")}
    if not any(resizing.values()) and encoder:
        resizing["long_side"] = select_long_side(sizes, recipe)
    elif not any(resizing.values()):
        resizing = select_resizing(sizes, recipe == "small")
    input_sides = dataset.compute_input_sizes(Config(**resizing)).max(1)
    factors = (input_sides / dataset.sizes.max(1))[image_index]
    lengths = sizes.lengths * factors

    settings = resizing | select_augmentation(appearance, labels, lengths)
    if encoder:
        settings |= {
            "encoder": encoder,
            # The encoder was trained on upright photographs, and the cache has few views of each image.
            "flips": "none" if settings["flips"] == "none" else "horizontal",
            **fit_encoder_settings(recipe, lengths, labels, input_sides, overrides),
        }
    else:
        settings |= _fit_network(recipe == "small", lengths, input_sides, len(dataset.classes), overrides)
    median = float(np.median(lengths))
    return settings, ObjectStatistics(boxes * factors[:, None], image_index, median, len(dataset.classes))


def _allows_default_encoder(overrides: Settings) -> bool:
    """Return whether the model can have an encoder, and the user has chosen no other network or input."""
    model_class = get_model_class(overrides.get("model", Config.model))
    return issubclass(model_class, DenseModel) and not overrides.keys() & {
        "backbone",
        "stage_widths",
        "channels",
    }


def _fit_network(
    is_small: bool, lengths: np.ndarray, input_sides: np.ndarray, class_count: int, overrides: Settings
) -> Settings:
    """Return the settings of a run without an encoder. `lengths` [N] and `input_sides` [I] are resized."""
    median, longest = np.quantile(lengths, [0.5, 0.98])

    # Levels are added until the last one covers the long objects, and the crop is large enough for those.
    first_stride = 4 if is_small or median < 48 else 8
    level_count = 1 + max(0, math.ceil(math.log2(longest / 2 / (Config.reach * first_stride))))
    strides = overrides.get("strides") or tuple(first_stride << level for level in range(min(level_count, 5)))
    image_side = np.quantile(input_sides, 0.9)
    crop = 32 * math.ceil(min(max(1.5 * longest, 96 if is_small else 512), image_side) / 32)
    batch_size = overrides.get("batch_size") or (4 if is_small and crop > 128 else 8)

    # The map is as fine as the objects need, unless it would then have over 128 output channels.
    map_strides = (
        stride
        for stride in ((1, 2) if median < 48 else (2,))
        if class_count * (strides[0] / stride) ** 2 <= 128
    )
    settings: Settings = {
        "strides": strides,
        "crop": crop,
        "batch_size": batch_size,
        "map_stride": next(map_strides, min(4, strides[0])),
        "steps": int(np.clip(100 * len(input_sides) / batch_size, 5_000, 90_000)),
    }
    if is_small:
        stage_count = max(4, min(6, max(strides).bit_length()))
        settings["stage_widths"] = (16, 32, 64, 96, 128, 128)[:stage_count]
        settings["map_detail"] = (
            overrides.get("model", Config.model) == "contour"
            and (strides[0], settings["map_stride"]) == (4, 1)
            and not any(name == "backbone" or name.startswith("map_") for name in overrides)
        )
        # The wider network runs a fifth fewer steps in a given time, and breaks even at about three minutes.
        # On small objects it gains nothing in five, and predicts a third more slowly.
        minutes, steps = (10, 10_000) if settings["map_detail"] else (3, 5_000)
        duration = {"steps": settings["steps"]} | overrides
        if duration["minutes"] >= minutes if "minutes" in duration else duration["steps"] >= steps:
            settings |= {
                "stage_widths": (24, 48, 64, 96, 128, 128)[:stage_count],
                "width": 64,
                "map_depth": 1,
            }
    return settings
