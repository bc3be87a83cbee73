"""Decoding of ExtremeNet's maps into one group of four extreme points for each object."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cpseg_fast import extreme_decode, suppress_ghosts
from cpseg_fast.config import Config
from cpseg_fast.ops.box_nms import box_nms
from cpseg_fast.ops.extreme_decode import MAX_PEAKS

SOFT_NMS_SIGMA = 0.5
MIN_GHOST_SCORE = 0.2  # after NMS, the contained rule halves only scores above this
SIZE_WEIGHT = 4.0  # a group 1.5 times as wide as its center predicts keeps half of its score


class ExtremeMaps(NamedTuple):
    heatmaps: Tensor  # [B,5,C,h,w] logits
    offsets: Tensor  # [B,4,2,h,w] in cells
    sizes: Tensor  # [B,2,h,w]: the log of the width and height, in cells, of an object centered here


class Groups(NamedTuple):
    points: Tensor  # [N,4,2] in cells: top, left, bottom, right
    scores: Tensor  # [N]
    labels: Tensor  # [N]

    def compute_boxes(self) -> Tensor:
        return torch.cat([self.points.amin(1), self.points.amax(1)], 1)

    def select_rows(self, index: Tensor | slice) -> "Groups":
        return Groups(self.points[index], self.scores[index], self.labels[index])

    def rescore(self, scores: Tensor, threshold: float) -> "Groups":
        """Return the groups whose new `scores` exceed `threshold`, by descending score."""
        order = scores.argsort(descending=True, stable=True)
        return self._replace(scores=scores).select_rows(order[scores[order] > threshold])

    def apply_box_nms(self, iou_threshold: float) -> "Groups":
        return self.select_rows(
            box_nms(self.compute_boxes(), self.scores, self.labels, iou_threshold=iou_threshold)
        )


def find_objects(maps: ExtremeMaps, config: Config) -> tuple[Groups, bool]:
    """Return the first image's objects by descending score, and whether a window reached `max_candidates`."""
    rows, columns = _get_windows(maps, config)
    results = [_decode_window_row(maps, rows, row, columns, config) for row in range(rows.last_index + 1)]
    row_groups, is_row_truncated = zip(*results, strict=True)
    groups = Groups(*map(torch.cat, zip(*row_groups, strict=True)))
    threshold = config.score_threshold
    if config.soft_nms:
        scores = apply_soft_nms(groups.compute_boxes(), groups.scores, groups.labels, threshold)
        groups = groups.rescore(scores, threshold)
    else:
        groups = groups.apply_box_nms(config.nms_threshold)
    if config.ghosts == "contained" and config.ghosts_after_nms:
        scores = suppress_ghosts(groups.compute_boxes(), groups.scores, groups.labels)
        groups = groups.rescore(scores.where(groups.scores > MIN_GHOST_SCORE, groups.scores), threshold)
    return groups, any(is_row_truncated)


def is_changed_by_peak_limit(groups: Groups, maps: ExtremeMaps, config: Config) -> bool:
    """Return whether `groups`, the result of `find_objects`, would differ without the limit `config.peaks`.

    The maps are decoded again only if a window has more local maxima above `peak_threshold` than that limit.
    """
    logits = maps.heatmaps[0, :4]
    is_peak = (logits == F.max_pool2d(logits, 3, 1, 1)) & (logits.sigmoid() >= config.peak_threshold)
    rows, columns = _get_windows(maps, config)
    column_counts = rows.unfold_maps(is_peak.sum(1).mT).sum(-1)  # [window rows,4,w]
    peak_count = int(columns.unfold_maps(column_counts).sum(-1).max())
    if peak_count <= config.peaks or config.peaks == MAX_PEAKS:
        return peak_count > config.peaks
    unlimited, _ = find_objects(maps, replace(config, peaks=min(peak_count, MAX_PEAKS)))
    returned = slice(config.max_detections or None)
    return not torch.equal(unlimited.scores[returned], groups.scores[returned])


class SlidingWindows(NamedTuple):
    """Windows along one axis. They overlap by half, so each contains its objects of up to half its size."""

    size: int
    step: int
    last_index: int  # of the window that includes the map's end

    @classmethod
    def from_length(cls, length: int, size: int) -> "SlidingWindows":
        size = min(size or length, length)
        step = max(1, size // 2)
        return cls(size, step, -((size - length) // step))

    def unfold_maps(self, maps: Tensor) -> Tensor:
        """Return [...,length] as [windows,...,size], with zeros past the end."""
        if padding := self.last_index * self.step + self.size - maps.shape[-1]:  # F.pad always copies
            maps = F.pad(maps, (0, padding))
        return maps.unfold(-1, self.size, self.step).movedim(-2, 0)

    def find_nearest_window(self, centers: Tensor) -> Tensor:
        """Return the index of the window whose midpoint is nearest to each of `centers`."""
        return ((centers - (self.size - self.step) / 2) // self.step).clamp(0, self.last_index)


def _get_windows(maps: ExtremeMaps, config: Config) -> list[SlidingWindows]:
    """Return the windows along y and along x."""
    window_size = config.group_window // config.map_stride
    return [SlidingWindows.from_length(side, window_size) for side in maps.heatmaps.shape[3:]]


def _decode_window_row(
    maps: ExtremeMaps, rows: SlidingWindows, row: int, columns: SlidingWindows, config: Config
) -> tuple[Groups, bool]:
    """Return the groups in one `row` of windows, decoded as a batch, and whether any window is full."""
    top = row * rows.step
    heatmaps = maps.heatmaps[0, ..., top : top + rows.size, :]
    points, scores, labels = extreme_decode(
        columns.unfold_maps(heatmaps.sigmoid()),
        columns.unfold_maps(maps.offsets[0, ..., top : top + rows.size, :]),
        k=config.peaks,
        peak_threshold=config.peak_threshold,
        center_threshold=config.center_threshold,
        aggregation=config.aggregation,
        max_detections=config.max_candidates or heatmaps.shape[2] * columns.size,
    )
    is_truncated = scores[:, -1].max().item() > config.score_threshold  # padding rows have score 0
    valid_index = window, _ = (labels >= 0).nonzero(as_tuple=True)
    corners = torch.stack([window * columns.step, torch.full_like(window, top)], 1)
    groups = Groups(points[valid_index] + corners[:, None], scores[valid_index], labels[valid_index])
    low, high = groups.compute_boxes().chunk(2, 1)
    x, y = ((low + high) / 2).unbind(1)
    if config.ghosts == "size":
        height, width = maps.sizes.shape[2:]
        expected = maps.sizes[0, :, y.long().clamp(0, height - 1), x.long().clamp(0, width - 1)].T
        mismatch = ((high - low).clamp(min=1).log() - expected).square().sum(1)
        groups = groups._replace(scores=groups.scores * (-SIZE_WEIGHT * mismatch).exp())
    elif config.ghosts == "contained" and not config.ghosts_after_nms:
        counts = window.bincount(minlength=len(labels)).tolist()
        by_window = (field.split(counts) for field in (groups.compute_boxes(), groups.scores, groups.labels))
        groups = groups._replace(scores=torch.cat([*map(suppress_ghosts, *by_window)]))
    is_nearest = (columns.find_nearest_window(x) == window) & (rows.find_nearest_window(y) == row)
    groups = groups.select_rows((is_nearest & (groups.scores > config.score_threshold)).nonzero()[:, 0])
    # Removing most duplicates in each row bounds the number of groups in memory for a large image.
    return groups if config.soft_nms else groups.apply_box_nms(config.nms_threshold), is_truncated


def apply_soft_nms(boxes: Tensor, scores: Tensor, labels: Tensor, threshold: float) -> Tensor:
    """Return the scores [N] after Gaussian Soft-NMS (Bodla et al., 2017), or 0 if not above `threshold`."""
    corners, pending, classes = (tensor.cpu().numpy() for tensor in (boxes, scores, labels))
    areas, final_scores = (corners[:, 2:] - corners[:, :2]).prod(1), np.zeros_like(pending)
    while pending.max(initial=0) > threshold:
        best = pending.argmax()
        final_scores[best] = pending[best]
        sides = np.minimum(corners[:, 2:], corners[best, 2:]) - np.maximum(corners[:, :2], corners[best, :2])
        intersections = sides.clip(min=0).prod(1) * (classes == classes[best])
        ious = intersections / (areas + areas[best] - intersections + 1e-9)
        pending = pending * np.exp(-(ious**2) / SOFT_NMS_SIGMA)
        pending[best] = 0
    return torch.from_numpy(final_scores).to(scores.device)
