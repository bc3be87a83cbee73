"""The input settings of a new run: its channels, its intensity range, and the pixel mean and deviation."""

import math
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpseg_fast.config import BUILTIN_BACKBONES, Config
from cpseg_fast.data.bit_depth import (
    ImageStatistics,
    compute_robust_maximum,
    measure_statistics,
    sample_pixels,
    select_white_level,
)
from cpseg_fast.data.channels import find_opaque_value, get_network_channel_count, select_channels
from cpseg_fast.data.dataset import Dataset
from cpseg_fast.data.images import read_header
from cpseg_fast.data.intensity import convert_pixels, measure_image
from cpseg_fast.models.backbone import get_timm_config

# Pixel statistics of photographs: ImageNet's mean, and the result of `_measure_pixels` on COCO.
PHOTO_MEAN, PHOTO_STD = np.array(Config.pixel_mean), 0.28
SAMPLE_COUNT = 16
MAX_SAMPLE_SIDE = 256
MIN_DEPTH_GAP = 6  # images whose peaks are this factor above those of all darker ones have another bit depth
MAX_MAXIMUM_RATIO = 8  # an image's maximum counts up to this multiple of the median image's


class _SampledImage(NamedTuple):
    name: str
    values: Tensor  # [C,h,w]: a strided subset of the pixels
    statistics: ImageStatistics
    maximum: float
    is_signed: bool


def compute_normalization(config: Config, dataset: Dataset) -> dict[str, Any]:
    """Return the input settings for a new run. The paper recipe assumes photographs' mean and deviation."""
    timm_config = None if config.backbone in BUILTIN_BACKBONES else get_timm_config(config.backbone)
    if timm_config and timm_config.fixed_input_size:
        raise ValueError(
            f"backbone {config.backbone} takes images of one size only: choose a convolutional one"
        )
    images = _sample_images(dataset, config)
    settings = _select_channels(images, dataset, config)
    if not config.intensity_range:
        settings |= _measure_intensity(images)
    has_statistics = (config.pixel_mean, config.pixel_std) != (Config.pixel_mean, Config.pixel_std)
    config = replace(config, **settings)
    count = config.channel_count
    if has_statistics and not len(config.pixel_mean) == len(config.pixel_std) == count:
        raise ValueError(
            f"the network reads {count} channels of these images, but pixel_mean and pixel_std have "
            f"{len(config.pixel_mean)} and {len(config.pixel_std)} values, as given or from --init-from"
        )

    mean, std = _measure_pixels(images, config)
    if has_statistics and config.intensity_statistics:
        settings |= _match_inherited_range(config, std.max())
    pretrained = timm_config if config.pretrained else None
    if config.recipe == "paper" and count == 3:
        return settings | ({"pixel_mean": pretrained.mean, "pixel_std": pretrained.std} if pretrained else {})
    if pretrained:  # its batch norm statistics are frozen, so the data is matched to that of its training
        contrast = std / PHOTO_STD
        mean = mean - contrast * np.resize(PHOTO_MEAN - pretrained.mean, count)
        std = contrast * np.resize(pretrained.std, count)
    return settings | {"pixel_mean": tuple(mean.tolist()), "pixel_std": tuple(std.tolist())}


def _sample_images(dataset: Dataset, config: Config) -> list[_SampledImage]:
    """Decode a few images with objects, and one of each channel count. Training reports unreadable ones."""
    images, errors = [], []
    indices = dataset.sample_image_indices(SAMPLE_COUNT, dataset.image_index)
    counts, first_indices = np.unique(dataset.channel_counts, return_index=True)
    is_unseen = (counts > 0) & ~np.isin(counts, dataset.channel_counts[indices])
    for index in indices + first_indices[is_unseen].tolist():
        try:
            values = dataset.decode_image(index)
        except ValueError as error:
            errors.append(str(error))
            continue
        images.append(_measure_sample(dataset.paths[index], values, config))
    if not images:
        raise ValueError(errors[0])
    return images


def _measure_sample(name: str, values: Tensor, config: Config) -> _SampledImage:
    indices = list(range(len(values)))
    if config.channels and max(config.channels) < len(values):
        indices = list(config.channels)
    elif len(values) == 4 and find_opaque_value(values, allow_translucent=False):
        indices = indices[:3]
    samples = sample_pixels(values)[indices]
    statistics = measure_statistics(samples, values)
    if values.dtype == torch.uint8:  # any maximum gives a white level of 255
        maximum = 255.0
    else:  # the samples can miss small objects, which the white level must not clip
        maximum = max(compute_robust_maximum(values[i : i + 1]) for i in indices)
    step = max(4, math.ceil(max(values.shape[1:]) / MAX_SAMPLE_SIDE))
    subset = values[:, ::step, ::step].cpu().clone()
    return _SampledImage(name, subset, statistics, maximum, is_signed=bool((samples < 0).all(1).any()))


def _select_channels(images: list[_SampledImage], dataset: Dataset, config: Config) -> dict[str, Any]:
    """Return `channel_count` and `channels`. Raises ValueError if the images cannot share a network."""
    counts = {len(image.values) for image in images}
    channels, count = config.channels, len(config.channels) or max(counts)
    if not channels and count == 4:
        is_alpha = all(find_opaque_value(image.values, allow_translucent=False) for image in images)
        count = 3 if is_alpha or counts & {1, 3} else 4
    elif not channels and counts == {3} and not dataset.load_image:
        # Prediction would otherwise take three TIFF pages without an axis name for frames.
        channels = (0, 1, 2) if read_header(Path(images[0].name)).has_unnamed_pages else ()
    settings: dict[str, Any] = {"channels": channels, "channel_count": get_network_channel_count(count)}
    for image in images:
        try:
            select_channels(image.values, replace(config, **settings))
        except ValueError as error:
            context = f"the training images have {sorted(counts)} channels. " * (len(counts) > 1)
            raise ValueError(f"{context}{image.name}: {error}") from error
    return settings


def _measure_intensity(images: list[_SampledImage]) -> dict[str, Any]:
    """Return `intensity_range` and `intensity_statistics`, which are relative to each bit depth's white."""
    groups = _group_by_bit_depth([image for image in images if image.statistics.levels[0] > 0])
    if not groups:
        return {"intensity_range": (0.0, select_white_level(0, bool(images[0].statistics.is_integral)))}
    white_levels, relative_levels = [], []
    for group in groups:
        maxima = [image.maximum for image in group]
        is_integral = all(image.statistics.is_integral for image in group)
        maximum = min(max(maxima), MAX_MAXIMUM_RATIO * float(np.median(maxima)))
        white = select_white_level(maximum, is_integral)
        white_levels += [white] * len(group)
        relative_levels += [image.statistics.levels / white for image in group]
    # With a white level of 255, 8-bit images keep their scale however dark they are.
    white = 255.0 if 255 in white_levels else max(white_levels, key=white_levels.count)
    return {
        "intensity_range": (-white if any(image.is_signed for image in images) else 0.0, white),
        "intensity_statistics": tuple(torch.cat(torch.stack(relative_levels).aminmax(dim=0)).tolist()),
    }


def _group_by_bit_depth(images: list[_SampledImage]) -> list[list[_SampledImage]]:
    """Group images by dtype, and split wider dtypes where both the peak and the median have a large gap."""
    groups_by_kind: dict[object, list[list[_SampledImage]]] = defaultdict(list)
    for image in sorted(images, key=lambda image: image.statistics.levels[1].item()):
        is_8_bit = image.values.dtype == torch.uint8
        groups = groups_by_kind[is_8_bit, image.values.is_floating_point()]
        darker = torch.stack([other.statistics.levels for other in groups[-1]]) if groups else None
        if darker is None or (
            not is_8_bit and (image.statistics.levels[:2] > MIN_DEPTH_GAP * darker.amax(0)[:2]).all()
        ):
            groups.append([])
        groups[-1].append(image)
    return [group for groups in groups_by_kind.values() for group in groups]


def _measure_pixels(images: list[_SampledImage], config: Config) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the standard deviation of each of the network's channels."""
    converted = [convert_pixels(image.values, measure_image(image.values, config)) for image in images]
    pixels = torch.cat([image.flatten(1).expand(config.channel_count, -1) for image in converted], 1)
    std, mean = (values.double().numpy() for values in torch.std_mean(pixels, 1, correction=0))
    shared_std = max(std.max(), 1e-4)
    if config.channel_count == 3 and config.intensity_range[1] in (1, 255):  # colors keep their balance
        return mean, np.full(3, shared_std)
    # Much weaker channels are amplified, within a limit that keeps an empty channel's noise small.
    return mean, (4 * std).clip(shared_std / 256, shared_std)


def _match_inherited_range(config: Config, data_std: float) -> dict[str, Any]:
    """Raise the white level to 65535 if the given `pixel_std` refers to that, as a format-1 run's does."""
    low, white = config.intensity_range
    factor = 65535 / white
    if not 255 < white < 65535 or max(config.pixel_std) > data_std / math.sqrt(factor):
        return {}
    statistics = tuple(value / factor for value in config.intensity_statistics)
    return {"intensity_range": (low * factor, 65535.0), "intensity_statistics": statistics}
