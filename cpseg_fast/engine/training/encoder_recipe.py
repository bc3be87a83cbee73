"""When a run uses a frozen encoder, and the settings that go with one."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from cpseg_fast.config import Config
from cpseg_fast.data.dataset import Dataset
from cpseg_fast.engine.reporting.upper_bounds import FUSED_SECTORS, estimate_upper_bounds
from cpseg_fast.engine.training.appearance import Appearance
from cpseg_fast.engine.training.resizing import ObjectSizes, compute_shortest_class_length
from cpseg_fast.models.encoder import ENCODER_STRIDE

DEFAULT_ENCODER = "vit_small_patch14_dinov2.lvd142m"
MIN_IMAGE_SIDE = 224
MIN_RELATIVE_LENGTH = 0.12  # of the median object to its image: over two feature cells at a long side of 320
MIN_MINUTES, MIN_STEPS = 1, 200
LONG_SIDES = {"small": 320, "large": 640}  # a class of small objects can double these
MIN_CLASS_CELLS = 1.25  # on the first level, along the median object of each class
VIEWS_PER_MINUTE = 160  # two Xeon cores at 2.0 GHz encode them in about half of that time
MIN_SAMPLES_PER_VIEW = 4
MAX_VIEWS_PER_IMAGE = 4
FUSE_GROWTHS = (0.1, 0.2, 0.3, 0.4)
MAX_GROWTH_LOSS = 8  # in the mask AP of perfect predictions

ENCODER_SETTINGS: dict[str, Any] = {
    "backbone": "small",
    "pretrained": False,
    "norm": "batch",
    "class_tower": False,
    "optimizer": "muon",
    "learning_rate": 0.015,
    "map_stride": 2,
    "class_agnostic_map": True,
    "paste_count": 6,
    "distance_weight": 2.0,
    "mask_weight": 2.5,
    "max_candidates": 3000,  # a few hundred locations, each with low scores for several classes
    "nms_threshold": 0.4,
    "fuse_min_cells": 0.0,
}
RECIPE_SETTINGS: dict[str, dict[str, Any]] = {
    "small": {
        "stage_widths": (16, 32),
        "width": 96,
        "tower_depth": 1,
        "batch_size": 4,
        "checkpoint_seconds": 60.0,
    },
    "large": {
        "stage_widths": (32, 64),
        "width": 192,
        "tower_depth": 2,
        "batch_size": 8,
        "learning_rate": 0.005,
    },
}


def select_long_side(sizes: ObjectSizes, recipe: str) -> int:
    """Return the long side of the images of a run with an encoder."""
    long_side = max(LONG_SIDES[recipe], np.median(sizes.image_sides) * sizes.compute_min_factor())
    return ENCODER_STRIDE * math.ceil(long_side / ENCODER_STRIDE)


def needs_encoder(sizes: ObjectSizes, appearance: Appearance, recipe: str, overrides: dict[str, Any]) -> bool:
    """Return whether the data are photographs of large objects, and the run is long enough to encode them."""
    if 0 < overrides.get("minutes", 0) < MIN_MINUTES or 0 < overrides.get("steps", 0) < MIN_STEPS:
        return False
    if (
        np.median(sizes.image_sides) < MIN_IMAGE_SIDE
        or select_long_side(sizes, recipe) > 2 * LONG_SIDES[recipe]
    ):
        return False
    if sizes.fill_images():
        return appearance.has_tones
    return appearance.has_colors and bool(np.median(sizes.lengths / sizes.image_sides) >= MIN_RELATIVE_LENGTH)


def fit_encoder_settings(
    recipe: str, lengths: np.ndarray, labels: np.ndarray, input_sides: np.ndarray, overrides: dict[str, Any]
) -> dict[str, Any]:
    """Return the settings for objects of `lengths` [N] in images of long sides `input_sides` [I], resized."""
    settings = ENCODER_SETTINGS | RECIPE_SETTINGS[recipe]
    shortest = compute_shortest_class_length(lengths, labels)
    first_stride = next((stride for stride in (16, 8) if shortest >= MIN_CLASS_CELLS * stride), 4)
    last_stride = 64 if np.quantile(lengths, 0.98) > 512 else 32
    batch_size = overrides.get("batch_size", settings["batch_size"])
    steps = overrides.get("steps") or int(np.clip(30 * len(input_sides) / batch_size, 2_000, 90_000))
    view_count = VIEWS_PER_MINUTE * overrides.get("minutes", 0) or steps * batch_size / MIN_SAMPLES_PER_VIEW
    strides = tuple(stride for stride in (4, 8, 16, 32, 64) if first_stride <= stride <= last_stride)
    return settings | {
        "strides": strides,
        "instance_attention": max(overrides.get("strides") or strides) >= ENCODER_STRIDE,
        "crop": min(int(input_sides.max()), 2 * LONG_SIDES[recipe]),  # zoom then never enlarges the batch
        "steps": steps,
        "encoder_views": math.ceil(min(view_count, MAX_VIEWS_PER_IMAGE * len(input_sides))),
    }


def select_fuse_growth(dataset: Dataset, config: Config) -> float:
    """Return the largest growth at which perfect contours take in little of their neighbors.

    Growth recovers the tips that predicted contours cut off, but one map cannot separate adjacent objects.
    """
    bounds = {
        growth: estimate_upper_bounds(dataset, replace(config, fuse_growth=growth), [FUSED_SECTORS])[
            FUSED_SECTORS
        ]
        for growth in FUSE_GROWTHS
    }
    return max(growth for growth, ap in bounds.items() if ap >= max(bounds.values()) - MAX_GROWTH_LOSS)
