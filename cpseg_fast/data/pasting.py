"""Copy-paste augmentation (Ghiasi et al., 2021): objects of other samples are copied to a sample's free area.

Objects move by whole cells of the encoder, so that cached features can move with their pixels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from cpseg_fast import Polygons, mask_iou, rasterize, rasterize_rle
from cpseg_fast.data.augmentation import Augmenter, Sample
from cpseg_fast.data.dataset import Dataset
from cpseg_fast.models.encoder import ENCODER_STRIDE as CELL_SIDE

MAX_SHARED_FRACTION = 0.25  # of another object's area; a copy of more would be an unlabeled object
POSITION_MARGIN = 0.1  # around the range of a class's centers, as a fraction of the image


class Cutout(NamedTuple):
    """An object within the cells that its box touches."""

    corner: np.ndarray  # the first cell, as (x, y)
    mask: np.ndarray  # bool, by pixel
    cells: np.ndarray  # bool, by cell


@dataclass
class View:
    """An augmented image, with its encoder features [C,h,w] if they are cached."""

    sample: Sample
    dataset: Dataset
    features: Tensor | None = None
    _cutouts: dict[int, Cutout] = field(default_factory=dict, init=False)

    @cached_property
    def polygons(self) -> Polygons:
        """The unclipped objects, in the sample's pixels."""
        objects = self.dataset.polygons[torch.from_numpy(self.sample.object_indices)]
        return objects.transform(self.sample.matrices)

    @cached_property
    def free_cells(self) -> np.ndarray:
        """Bool [h,w]: the whole cells that no object or ignored region touches."""
        rows, columns = (side // CELL_SIDE for side in self.sample.pixels.shape[1:])
        size = (max(1, rows) * CELL_SIDE, max(1, columns) * CELL_SIDE)
        is_object = rasterize_rle(self.polygons, size).to_label_image().numpy() > 0
        return ~_find_touched_cells(is_object)[:rows, :columns]

    @cached_property
    def donor_rows(self) -> np.ndarray:
        """The rows of `polygons` that can be copied: complete objects that contain little of any other."""
        height, width = self.sample.pixels.shape[1:]
        boxes, masks = self.polygons.boxes().numpy(), rasterize_rle(self.polygons, (height, width))
        is_complete = ((boxes[:, :2] > -1) & (boxes[:, 2:] < (width + 1, height + 1))).all(1)
        # With `iscrowd`, the divisor is the area of the first argument's mask.
        shared = mask_iou(masks, masks, torch.ones(len(masks), dtype=torch.bool)).fill_diagonal_(0)
        is_separate = (shared <= MAX_SHARED_FRACTION).all(0) & (masks.areas() > 0)
        is_crowd = self.dataset.crowd.numpy()[self.sample.object_indices]
        return np.flatnonzero(is_complete & is_separate.numpy() & ~is_crowd)

    def get_cutout(self, row: int) -> Cutout:
        """Return the cutout of a row of `polygons`, which is rasterized on first use."""
        if row not in self._cutouts:
            polygon = self.polygons[row : row + 1]
            low, high = polygon.boxes().numpy().reshape(2, 2).clip(0, self.sample.pixels.shape[:0:-1])
            corner = (low // CELL_SIDE).astype(int)
            left, top = corner * CELL_SIDE
            width, height = np.maximum(1, np.ceil(high) - (left, top)).astype(int).tolist()
            mask = rasterize(polygon.transform([[1, 0, -left], [0, 1, -top]]), (height, width))[0].numpy()
            self._cutouts[row] = Cutout(corner, mask, _find_touched_cells(mask))
        return self._cutouts[row]


class Paster:
    """Position may be what defines a class, so a copy stays near the range of its class's positions."""

    def __init__(self, augmenter: Augmenter) -> None:
        dataset = augmenter.dataset
        self.labels, self.class_weights = dataset.labels.numpy(), augmenter.class_weights
        centers = augmenter.boxes.mean(0).T / dataset.sizes[dataset.image_index.numpy(), ::-1]
        self.min_centers = np.ones((len(dataset.classes), 2))
        self.max_centers = np.zeros((len(dataset.classes), 2))
        np.minimum.at(self.min_centers, self.labels, centers - POSITION_MARGIN)
        np.maximum.at(self.max_centers, self.labels, centers + POSITION_MARGIN)

    def paste_objects(self, view: View, donors: Sequence[View], rng: np.random.Generator) -> View:
        """Return a copy of `view` with one object of each of `donors`, if it has one that fits."""
        sample, free_cells = view.sample, view.free_cells.copy()
        donors = [donor for donor in donors if donor.sample.pixels.dtype == sample.pixels.dtype]
        channel_count = max(len(other.sample.pixels) for other in [view, *donors])  # gray images have one
        pixels = sample.pixels.expand(channel_count, -1, -1).clone()
        features = None if view.features is None else view.features.clone()
        object_indices, matrices = [sample.object_indices], [sample.matrices]
        for donor in donors:
            if not len(donor.donor_rows):
                continue
            labels = self.labels[donor.sample.object_indices]
            weights = self.class_weights[labels[donor.donor_rows]]
            row = int(donor.donor_rows[(rng.exponential(size=len(weights)) / weights).argmin()])
            source, mask, cells = donor.get_cutout(row)
            target = self._draw_position(free_cells, cells, labels[row], rng)
            if target is None:
                continue
            _crop(free_cells, target, cells.shape)[cells] = False
            _copy_region(pixels, target * CELL_SIDE, donor.sample.pixels, source * CELL_SIDE, mask)
            if features is not None and donor.features is not None:
                _copy_region(features, target, donor.features, source, cells)
            matrix = donor.sample.matrices[row, None].copy()
            matrix[..., 2] += (target - source) * CELL_SIDE
            object_indices.append(donor.sample.object_indices[row, None])
            matrices.append(matrix)
        sample = Sample(pixels, sample.gain, np.concatenate(object_indices), np.concatenate(matrices))
        return View(sample, view.dataset, features)

    def _draw_position(
        self, free_cells: np.ndarray, cells: np.ndarray, label: int, rng: np.random.Generator
    ) -> np.ndarray | None:
        """Return a random (x, y) at which every true element of `cells` lies on a free cell, or None."""
        if cells.shape[0] > free_cells.shape[0] or cells.shape[1] > free_cells.shape[1]:
            return None
        fits = sliding_window_view(free_cells, cells.shape)[:, :, cells].all(2)
        corners = np.argwhere(fits.T)
        centers = (corners + np.divide(cells.shape[::-1], 2)) / free_cells.shape[::-1]
        corners = corners[
            ((self.min_centers[label] <= centers) & (centers <= self.max_centers[label])).all(1)
        ]
        return corners[rng.integers(len(corners))] if len(corners) else None


def _find_touched_cells(mask: np.ndarray) -> np.ndarray:
    """Return whether each cell contains a true pixel of `mask`."""
    for axis, side in enumerate(mask.shape):
        mask = np.logical_or.reduceat(mask, np.arange(0, side, CELL_SIDE), axis)
    return mask


def _crop(array: np.ndarray, corner: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return array[..., corner[1] : corner[1] + size[0], corner[0] : corner[0] + size[1]]


def _copy_region(
    target: Tensor, target_corner: np.ndarray, source: Tensor, source_corner: np.ndarray, mask: np.ndarray
) -> None:
    source_region = _crop(source.numpy(), source_corner, mask.shape)
    np.copyto(_crop(target.numpy(), target_corner, mask.shape), source_region, where=mask)
