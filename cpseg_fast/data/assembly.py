"""Builds a `Dataset` from the images and objects that the reader of any format found."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from cpseg_fast import Polygons, rasterize_rle
from cpseg_fast.data.dataset import Dataset, ScoringRecords
from cpseg_fast.data.probing import ImageRecord

RASTER_BATCH_SIZE = 8192  # objects whose RLE is in memory at once
MIN_COLUMN_PIXELS = 3  # the fill rule rounds negative coordinates differently, which can add a pixel


def measure_mask_areas(polygons: Polygons, sizes: np.ndarray) -> np.ndarray:
    """Return the pixel count [N] of each instance on a canvas of its (height, width) in `sizes [N,2]`."""
    areas = np.zeros(len(polygons), np.int64)
    if not len(areas):
        return areas
    # Instances that end inside their canvas have the same pixels on a larger one, so they share calls.
    is_inside = (polygons.boxes().numpy()[:, :1:-1] <= sizes).all(1)
    canvases = np.where(is_inside[:, None], sizes.max(0), sizes)
    order = np.lexsort(canvases.T)
    for group in np.split(order, 1 + np.flatnonzero(np.diff(canvases[order], axis=0).any(1))):
        height, width = canvases[group[0]].tolist()
        for indices in np.split(group, range(RASTER_BATCH_SIZE, len(group), RASTER_BATCH_SIZE)):
            areas[indices] = (
                rasterize_rle(polygons[torch.from_numpy(indices)], (height, width)).areas().numpy()
            )
    return areas


def find_nonempty_masks(polygons: Polygons, sizes: np.ndarray) -> np.ndarray:
    """Return `measure_mask_areas(polygons, sizes) > 0`, rasterizing only one column of most instances."""
    if not len(polygons):
        return np.zeros(0, bool)
    heights, widths = sizes.T
    translations = np.tile(np.eye(2, 3), (len(polygons), 1, 1))
    centers = polygons.boxes().numpy()[:, ::2].mean(1)
    translations[:, 0, 2] = -np.floor(centers.clip(0, widths - 1))
    columns = rasterize_rle(polygons.transform(translations), (int(heights.max()), 1))
    first_rows = columns.boxes().numpy()[:, 1]
    has_pixels = (columns.areas().numpy() >= MIN_COLUMN_PIXELS) & (first_rows + MIN_COLUMN_PIXELS <= heights)
    others = np.flatnonzero(~has_pixels)
    has_pixels[others] = measure_mask_areas(polygons[torch.from_numpy(others)], sizes[others]) > 0
    return has_pixels


def assemble_dataset(
    images: Sequence[ImageRecord],
    polygons: Polygons,
    *,
    image_index: np.ndarray,
    labels: np.ndarray,
    classes: list[str],
    notes: list[str],
    annotation_paths: Sequence[Path] = (),
    crowd: np.ndarray | None = None,
    has_pixels: np.ndarray | None = None,
) -> Dataset:
    """Return a dataset of M annotations, sorted by `image_index [M]`. Images and classes get ids from 1.

    `labels`, `crowd` and `has_pixels` have shape [M]. Annotations without pixels count only in the metrics.
    """
    count = len(labels)
    crowd = np.zeros(count, bool) if crowd is None else crowd
    has_pixels = np.ones(count, bool) if has_pixels is None else has_pixels
    return Dataset(
        paths=np.array([image.path for image in images]),
        sizes=np.array([image.size for image in images]),
        upright=np.array([image.upright for image in images]),
        channel_counts=np.array([image.channel_count for image in images]),
        starts=np.searchsorted(image_index[has_pixels], np.arange(len(images) + 1)),
        image_ids=list(range(1, len(images) + 1)),
        polygons=polygons if has_pixels.all() else polygons[torch.from_numpy(has_pixels)],
        labels=torch.from_numpy(labels[has_pixels]),
        crowd=torch.from_numpy(crowd[has_pixels]),
        classes=classes,
        category_ids=list(range(1, len(classes) + 1)),
        notes=notes,
        scoring=ScoringRecords(
            image_index, labels, crowd, has_pixels, np.full(count, np.nan), np.full((count, 4), np.nan), []
        ),
        annotation_paths=tuple(annotation_paths),
    )
