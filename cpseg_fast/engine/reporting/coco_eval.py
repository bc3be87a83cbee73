"""COCOeval's matching and precisions, computed on arrays of the pairs that overlap.

COCOeval holds the IoU of every detection with every object of an image: 80 GB for 100,000 objects.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from cpseg_fast import _native
from cpseg_fast.engine.inference.overlaps import Overlaps

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
AREA_RANGES = ((0, 1e10), (0, 32**2), (32**2, 96**2), (96**2, 1e10))  # all, small, medium, large


class Outcome(IntEnum):
    """The result of matching one detection, as in csrc/cpu/average_precision.h."""

    UNMATCHED = 0
    TRUE_POSITIVE = 1
    IGNORED = 2


class DetectionRows(NamedTuple):
    """N detections. Each field has shape [N]."""

    scores: np.ndarray
    labels: np.ndarray
    areas: np.ndarray
    is_primary: np.ndarray  # `predict` keeps it: no other class has a better detection of the same object


class TargetRows(NamedTuple):
    """M annotations. Each field has shape [M]."""

    labels: np.ndarray
    areas: np.ndarray
    crowd: np.ndarray


class Comparison(NamedTuple):
    """Detections, targets, and the pairs of one class and image whose IoU reaches the lowest threshold."""

    detections: DetectionRows
    targets: TargetRows
    overlaps: Overlaps


def merge_comparisons(comparisons: Sequence[Comparison]) -> tuple[Comparison, np.ndarray]:
    """Join the images' `comparisons`, with detections sorted by class, descending score and given order.

    A detection's pairs are in COCOeval's order of preference. The second result [N] is
    each detection's rank by score within its image and class.
    """
    detection_parts, target_parts, overlap_parts = zip(*comparisons, strict=True)
    detections = DetectionRows(*map(np.concatenate, zip(*detection_parts, strict=True)))
    targets = TargetRows(*map(np.concatenate, zip(*target_parts, strict=True)))
    first, second, ious = map(np.concatenate, zip(*overlap_parts, strict=True))
    detection_counts, target_counts, pair_counts = (
        np.array([len(part[0]) for part in parts]) for parts in (detection_parts, target_parts, overlap_parts)
    )
    first = first + np.repeat(detection_counts.cumsum() - detection_counts, pair_counts)
    second = second + np.repeat(target_counts.cumsum() - target_counts, pair_counts)

    order = np.lexsort((-detections.scores, detections.labels))
    positions = np.empty_like(order)
    positions[order] = np.arange(len(order))
    detections = DetectionRows(*(column[order] for column in detections))
    image_index = np.repeat(np.arange(len(comparisons)), detection_counts)[order]
    ranks = _rank_within_groups(detections.labels * len(comparisons) + image_index)
    overlaps = Overlaps(positions[first], second, ious)
    overlaps = overlaps.select_pairs(np.lexsort((-second, -ious, overlaps.first_index)))
    return Comparison(detections, targets, overlaps), ranks


def compute_precisions(
    comparison: Comparison, selections: Sequence[np.ndarray], class_count: int
) -> np.ndarray:
    """Return COCOeval's `eval["precision"]`: [IoU, recall, class, size range, selection], -1 if undefined.

    `comparison` is from `merge_comparisons`. Each selection is bool [N]: the detections below a rank.
    """
    detections, targets, _ = comparison
    shape = len(selections), len(AREA_RANGES), len(IOU_THRESHOLDS), class_count, len(RECALL_THRESHOLDS)
    precisions = np.empty(shape)
    class_starts = np.searchsorted(detections.labels, np.arange(class_count + 1))
    for range_index, (low, high) in enumerate(AREA_RANGES):
        is_ignored = targets.crowd | (targets.areas < low) | (targets.areas > high)
        is_in_range = (detections.areas >= low) & (detections.areas <= high)
        target_counts = np.bincount(targets.labels[~is_ignored], minlength=class_count)
        outcomes = match_detections(comparison, is_ignored, IOU_THRESHOLDS)
        for is_selected, curves in zip(selections, precisions[:, range_index], strict=True):
            _native.cpu.compute_precision_curves(
                outcomes, is_selected, is_in_range, class_starts, target_counts, RECALL_THRESHOLDS, curves
            )
    return precisions.transpose(2, 4, 3, 1, 0)


def match_detections(
    comparison: Comparison, is_ignored: np.ndarray, iou_thresholds: np.ndarray
) -> np.ndarray:
    """Return the `Outcome` [T,N] of each detection of a merged `comparison` at each threshold."""
    detections, targets, overlaps = comparison
    outcomes = np.empty((len(iou_thresholds), len(detections.scores)), np.int8)
    for threshold, row in zip(iou_thresholds, outcomes, strict=True):
        _native.cpu.match_detections(*overlaps, targets.crowd, is_ignored, threshold, row)
    return outcomes


def _rank_within_groups(groups: np.ndarray) -> np.ndarray:
    """Return [N]: the number of earlier elements with the same value."""
    order = groups.argsort(kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks
