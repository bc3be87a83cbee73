"""The scale of an image whose size differs from the training images', for a run that fixes a side.

The image shows either the same field of view at another resolution, which the run's resizing suits, or
another field of view at the same resolution, which needs the training images' resize factor.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cpseg_fast.engine.inference.stitching import TiledImage
from cpseg_fast.engine.inference.tiles import Tile, sample_tiles
from cpseg_fast.models import ResizeInfo
from cpseg_fast.models.base import Detections

MAX_SCALE_RATIO = 1.4  # scale jitter trains a model for this range
SCORE_POWER = 4  # a large, uncertain mask must not outweigh small, confident ones
PROBE_TILE_COUNT = 4
PROBE_MARGIN = 2  # the ratio of evidence at which the probe rejects the training scale


def find_alternative_resizing(resize_info: ResizeInfo, image_scales: Sequence[float]) -> ResizeInfo | None:
    """Return the resizing by the training images' median factor, unless `resize_info` resembles theirs."""
    if not image_scales:
        return None
    minimum, median, maximum = image_scales
    scale = max(resize_info.input_size) / max(resize_info.original_size)
    if min(minimum, median / MAX_SCALE_RATIO) <= scale <= max(maximum, median * MAX_SCALE_RATIO):
        return None
    height, width = (max(1, round(side * median)) for side in resize_info.original_size)
    return ResizeInfo(resize_info.original_size, (height, width))


def detect_at_better_scale(image: TiledImage, alternative: ResizeInfo, score_threshold: float) -> Detections:
    """Return the detections at the scale of `image` or of `alternative`, whichever has more evidence."""
    detections, rescaled = image.detect_objects(score_threshold), replace(image, resize_info=alternative)
    evidence = _compute_evidence(detections, score_threshold)

    tiles = image.layout.plan_tiles(alternative, 2 * image.layout.overlap)
    probe = sample_tiles(tiles, PROBE_TILE_COUNT)
    if len(tiles) > 4 * len(probe) and (expected := evidence @ _measure_coverage(detections, probe)):
        results = rescaled.detect_in_tiles(probe)
        if expected > PROBE_MARGIN * sum(
            _compute_evidence(part, score_threshold).sum() for _, part in results
        ):
            return detections

    rescaled_detections = rescaled.detect_objects(score_threshold)
    is_better = _compute_evidence(rescaled_detections, score_threshold).sum() > evidence.sum()
    return rescaled_detections if is_better else detections


def _compute_evidence(detections: Detections, score_threshold: float) -> np.ndarray:
    """Return [N]: each mask's area, weighted by confidence. A count would favor the finer scale."""
    scores = detections.scores.double()
    return (detections.masks.areas() * scores**SCORE_POWER * (scores > score_threshold)).numpy()


def _measure_coverage(detections: Detections, tiles: Sequence[Tile]) -> np.ndarray:
    """Return [N]: the fraction of each detection's box that lies in the cores of `tiles`."""
    boxes, cores = detections.masks.boxes().numpy()[:, None], np.stack([tile.get_core() for tile in tiles])
    sides = np.minimum(boxes[..., 2:], cores[:, 2:]) - np.maximum(boxes[..., :2], cores[:, :2])
    return (sides.clip(min=0) / (boxes[..., 2:] - boxes[..., :2])).prod(2).sum(1)
