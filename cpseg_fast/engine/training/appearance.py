"""Thumbnails of a sample of the training objects, and the tones and hues of their images."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cpseg_fast import Polygons, rasterize
from cpseg_fast.data.dataset import Dataset

MAX_IMAGE_COUNT = 32
MAX_DECODED_PIXELS = 40_000_000
MAX_OBJECTS_PER_IMAGE = 16
THUMBNAIL_SIDE = 12
SAMPLES_PER_CELL = 4  # along each side of a thumbnail's cell
PHOTO_GRID_SIDE = 64
MIN_TONE_COUNT, MIN_HUE_COUNT = 96, 32  # distinct values on that grid in a photograph


class Appearance(NamedTuple):
    """What a sample of the images shows."""

    thumbnails: Tensor  # [n,C,side,side]: a square around each object, in the units of its file
    masks: Tensor  # [n,1,side,side]: the fraction of each cell of that square that the object covers
    labels: Tensor  # [n]
    has_tones: bool  # most images are 8-bit gray or RGB, with as many brightness levels as a photograph
    has_colors: bool  # and with as many hues


def sample_appearance(dataset: Dataset) -> Appearance:
    """Decode up to `MAX_IMAGE_COUNT` images with objects. Unreadable ones are skipped."""
    count = int(np.clip(MAX_DECODED_PIXELS / dataset.sizes.prod(1).mean(), 2, MAX_IMAGE_COUNT))
    thumbnails, value_counts, object_indices = [], [], []
    for index in dataset.sample_image_indices(count, dataset.image_index):
        try:
            values = dataset.decode_image(index).cpu()
        except ValueError:
            continue
        object_range = dataset.get_object_range(index)
        indices = object_range.start + (~dataset.crowd[object_range]).nonzero()[:, 0]
        indices = indices[:: max(1, math.ceil(len(indices) / MAX_OBJECTS_PER_IMAGE))]
        thumbnails += [_make_thumbnail(values, box) for box in dataset.polygons[indices].boxes().tolist()]
        object_indices += indices.tolist()
        value_counts.append(_count_tones_and_hues(values))
    channel_count = min(map(len, thumbnails), default=0)
    masks = _make_mask_thumbnails(dataset.polygons[torch.tensor(object_indices, dtype=torch.int64)])
    tone_count, hue_count = np.median(value_counts or [(0, 0)], 0)
    return Appearance(
        torch.stack([thumbnail[:channel_count] for thumbnail in thumbnails]) if thumbnails else masks,
        masks,
        dataset.labels[object_indices],
        has_tones=bool(tone_count >= MIN_TONE_COUNT),
        has_colors=bool(tone_count >= MIN_TONE_COUNT and hue_count >= MIN_HUE_COUNT),
    )


def _make_mask_thumbnails(polygons: Polygons) -> Tensor:
    side, boxes = SAMPLES_PER_CELL * THUMBNAIL_SIDE, polygons.boxes()
    scales = side / (boxes[:, 2:] - boxes[:, :2]).amax(1).clamp(min=1e-3)[:, None, None]
    shifts = side / 2 - scales * (boxes[:, :2, None] + boxes[:, 2:, None]) / 2
    masks = rasterize(polygons.transform(torch.cat([scales * torch.eye(2), shifts], 2)), (side, side))
    return F.avg_pool2d(masks[:, None].float(), SAMPLES_PER_CELL)


def _make_thumbnail(values: Tensor, box: list[float]) -> Tensor:
    """Average a grid of samples over the square that encloses `box`, clamped to the image."""
    sample_count = SAMPLES_PER_CELL * THUMBNAIL_SIDE
    offsets = ((np.arange(sample_count) + 0.5) / sample_count - 0.5) * max(box[2] - box[0], box[3] - box[1])
    rows = ((box[1] + box[3]) / 2 + offsets).clip(0, values.shape[1] - 1).astype(int)
    columns = ((box[0] + box[2]) / 2 + offsets).clip(0, values.shape[2] - 1).astype(int)
    return F.avg_pool2d(values[:, rows[:, None], columns].float().nan_to_num(0, 0, 0), SAMPLES_PER_CELL)


def _count_tones_and_hues(values: Tensor) -> tuple[int, int]:
    """Count the distinct green values and channel differences on a grid, if `values` is gray or RGB."""
    is_opaque_rgba = len(values) == 4 and values.dtype == torch.uint8 and bool(values[3].min() == 255)
    if values.dtype != torch.uint8 or not (len(values) in (1, 3) or is_opaque_rgba):
        return 0, 0
    row_step, column_step = (max(1, side // PHOTO_GRID_SIDE) for side in values.shape[1:])
    red, green, blue = values[:3, ::row_step, ::column_step].expand(3, -1, -1).int()
    return len(green.unique()), len((512 * (red - green) + blue - green).unique())
