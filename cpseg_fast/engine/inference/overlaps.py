"""Overlapping pairs among many masks or boxes, without a matrix of all pairs."""

from typing import NamedTuple

import numpy as np
import torch

from cpseg_fast import RLE, _native

SAME_OBJECT_IOU = 0.7  # of masks of different classes


class Overlaps(NamedTuple):
    """P pairs of rows of two sets. Each field has shape [P], and `first_index` ascends."""

    first_index: np.ndarray
    second_index: np.ndarray
    ious: np.ndarray

    def select_pairs(self, index: np.ndarray) -> "Overlaps":
        return Overlaps(*(column[index] for column in self))


def find_mask_overlaps(
    first: RLE,
    second: RLE,
    min_iou: float,
    *,
    labels: tuple[np.ndarray, np.ndarray] | None = None,
    crowd: np.ndarray | None = None,
) -> Overlaps:
    """Return the pairs of CPU masks of one size whose `mask_iou` is at least `min_iou`, which is above 0.

    With `labels` for both sets, only masks of the same label are paired.
    """
    first_labels, second_labels = (
        (np.ascontiguousarray(x, np.int64) for x in labels) if labels else (None, None)
    )
    flags = None if crowd is None else np.ascontiguousarray(crowd, bool)
    return _make_overlaps(
        _native.cpu.find_mask_overlaps(first, second, first_labels, second_labels, True, flags, min_iou)
    )


def find_box_overlaps(first: np.ndarray, second: np.ndarray, min_iou: float, crowd: np.ndarray) -> Overlaps:
    """Like `find_mask_overlaps` for boxes as (x, y, width, height), with pycocotools' rounding."""
    arguments = (
        np.ascontiguousarray(first, float),
        np.ascontiguousarray(second, float),
        np.ascontiguousarray(crowd, bool),
    )
    return _make_overlaps(_native.cpu.find_box_overlaps(*arguments, min_iou))


def find_primary_detections(masks: RLE, labels: np.ndarray) -> np.ndarray:
    """Return bool [N]: false where an earlier mask of another class covers the same object."""
    if (labels == labels[:1]).all():
        return np.ones(len(labels), bool)
    classes = np.ascontiguousarray(labels, np.int64)
    pairs = _native.cpu.find_mask_overlaps(masks, masks, classes, classes, False, None, SAME_OBJECT_IOU)
    is_primary = np.ones(len(labels), bool)
    is_primary[pairs[1].numpy()] = False
    return is_primary


def suppress_pairs(overlaps: Overlaps, count: int) -> np.ndarray:
    """Return bool [count]: greedy NMS in which a kept row suppresses the later rows paired with it."""
    is_kept = [True] * count
    for first, second in zip(overlaps.first_index.tolist(), overlaps.second_index.tolist(), strict=True):
        if first < second and is_kept[first]:
            is_kept[second] = False
    return np.array(is_kept, bool)


def _make_overlaps(columns: tuple[torch.Tensor, ...]) -> Overlaps:
    first_index, second_index, ious = columns
    return Overlaps(first_index.numpy(), second_index.numpy(), ious.numpy())
