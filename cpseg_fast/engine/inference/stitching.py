"""Detection in the tiles of one image, merged so that each object appears once and whole."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cpseg_fast import RLE
from cpseg_fast.engine.inference.overlaps import Overlaps, find_mask_overlaps, suppress_pairs
from cpseg_fast.engine.inference.tiles import Tile, TileLayout
from cpseg_fast.models import ResizeInfo
from cpseg_fast.models.base import Detections

# Tolerances are a number of input pixels plus a fraction of the object's side.
CENTER_TOLERANCE = 2, 0.1  # by which two tiles can disagree on an object's center
EDGE_TOLERANCE = 3, 0.04  # by which the mask of a truncated object can fall short of the tile's edge
DUPLICATE_IOU = 0.3  # masks of one class from different tiles
FRAGMENT_OVERLAP = 0.2  # the fraction of a fragment that another part, or the whole, of its object covers
MAX_EXTRA_TILES = 3  # for one object

type DetectFunction = Callable[[Sequence[Tensor], ResizeInfo], Iterator[Detections]]


@dataclass(frozen=True)
class TiledImage:
    """A [C,H,W] `image` at the scale of `resize_info`. `detect` runs the model on crops of equal size."""

    image: Tensor
    resize_info: ResizeInfo
    layout: TileLayout
    detect: DetectFunction

    def detect_objects(self, score_threshold: float) -> Detections:
        """Return the image's detections. Truncated ones above `score_threshold` are detected again."""
        if not self.layout.needs_tiles(self.resize_info):
            return next(self.detect([self.image], self.resize_info))
        parts, fragments = [], []
        for tile, detections in self.detect_in_tiles(self.layout.plan_tiles(self.resize_info)):
            is_fragment = self._find_fragments(tile, detections, score_threshold)
            parts.append(select_detections(detections, ~is_fragment))
            fragments.append(select_detections(detections, is_fragment))
        parts += self._complete_fragments(concatenate_detections(fragments), score_threshold)
        return _merge_parts(parts)

    def detect_in_tiles(self, tiles: Sequence[Tile]) -> Iterator[tuple[Tile, Detections]]:
        """Yield each tile and the detections centered in or near its core, in the image's coordinates."""
        tiles_by_size = defaultdict(list)
        for tile in tiles:
            tiles_by_size[tile.get_resize_info()].append(tile)
        for resize_info, group in tiles_by_size.items():
            results = self.detect([tile.crop_image(self.image) for tile in group], resize_info)
            for tile, detections in zip(group, results, strict=True):
                boxes = detections.masks.boxes().numpy() + np.tile(tile.get_box()[:2], 2)
                is_owned = tile.contains_centers(boxes, self._compute_tolerances(boxes, *CENTER_TOLERANCE))
                owned = select_detections(detections, is_owned)
                yield tile, owned._replace(masks=tile.translate_masks(owned.masks, self._get_size()))

    def _get_size(self) -> tuple[int, int]:
        return self.resize_info.original_size

    def _compute_tolerances(self, boxes: np.ndarray, pixels: float, fraction: float) -> np.ndarray:
        """Return [N,2] as (x, y), in original pixels."""
        return pixels * np.array(self.resize_info.get_ratios()) + fraction * (boxes[:, 2:] - boxes[:, :2])

    def _is_truncated(self, tile: Tile, boxes: np.ndarray) -> np.ndarray:
        """Return bool [N]: whether each box reaches an edge of `tile` that is not an edge of the image."""
        tolerances, (low, high) = (
            self._compute_tolerances(boxes, *EDGE_TOLERANCE),
            np.split(tile.get_box(), 2),
        )
        is_at_start = (boxes[:, :2] < low + tolerances) & (low > 0)
        is_at_stop = (boxes[:, 2:] > high - tolerances) & (high < self._get_size()[::-1])
        return (is_at_start | is_at_stop).any(1)

    def _find_fragments(self, tile: Tile, detections: Detections, score_threshold: float) -> np.ndarray:
        is_truncated = self._is_truncated(tile, detections.masks.boxes().numpy())
        return is_truncated & (detections.scores > score_threshold).numpy()

    def _complete_fragments(self, fragments: Detections, score_threshold: float) -> Iterator[Detections]:
        """Yield the detections that replace `fragments`, from extra tiles centered on their objects.

        An extra tile replaces every fragment whose object it shows whole. While it truncates the object of
        the fragment that it is centered on, it grows and moves.
        """
        boxes = fragments.masks.boxes().numpy()
        first, second, _ = _find_covering_masks(fragments.masks, fragments.masks)
        first, second = np.append(first, second), np.append(second, first)
        extents = boxes.copy()  # of each fragment together with those that overlap it
        np.minimum.at(extents[:, :2], first, boxes[second, :2])
        np.maximum.at(extents[:, 2:], first, boxes[second, 2:])
        is_pending = np.ones(len(boxes), bool)
        for seed in np.argsort(-(extents[:, 2:] - extents[:, :2]).prod(1), kind="stable"):
            box = extents[seed]
            for attempt in range(1, MAX_EXTRA_TILES + 1):
                if not is_pending[seed]:
                    break
                tile = self._plan_extra_tile(box)
                ((_, detections),) = self.detect_in_tiles([tile])
                is_truncated = self._find_fragments(tile, detections, score_threshold)
                is_visible = ~self._is_truncated(tile, boxes)
                is_visible[second[first == seed]] = True
                rows = np.flatnonzero(is_pending & is_visible)
                pairs = _find_covering_masks(fragments.masks[rows], detections.masks)
                covered, covering = rows[pairs.first_index], pairs.second_index
                is_retried = is_truncated[covering]
                if len(seed_rows := covering[is_retried & (covered == seed)]):
                    box = detections.masks[seed_rows[:1]].boxes()[0].numpy()
                    if attempt == MAX_EXTRA_TILES:
                        is_retried &= ~np.isin(covering, seed_rows)
                        limits = (*detections.exceeded_limits, "tile_size")
                        detections = detections._replace(exceeded_limits=limits)
                is_pending[rows] = False
                is_pending[covered[is_retried]] = True
                yield select_detections(detections, np.unique(covering[~is_retried]))

    def _plan_extra_tile(self, box: np.ndarray) -> Tile:
        """Return a tile centered on `box`, with room for a longer object."""
        ratios, center = np.array(self.resize_info.get_ratios()), (box[:2] + box[2:]) / 2
        length = ((box[2:] - box[:2]) / ratios).max()
        radii = min(2 * length + self.layout.overlap, self.layout.max_size) / 2 * ratios
        return Tile.from_box([*center - radii, *center + radii], self.resize_info)


def _find_covering_masks(fragments: RLE, masks: RLE) -> Overlaps:
    return find_mask_overlaps(fragments, masks, FRAGMENT_OVERLAP, crowd=np.ones(len(masks), bool))


def select_detections(detections: Detections, index: np.ndarray | slice) -> Detections:
    rows = torch.from_numpy(index) if isinstance(index, np.ndarray) else index
    masks, scores, labels, limits = detections
    return Detections(masks[rows], scores[rows], labels[rows], limits)


def concatenate_detections(parts: Sequence[Detections]) -> Detections:
    """Join at least one part, and sort by descending score."""
    return _sort_parts(parts)[0]


def _sort_parts(parts: Sequence[Detections]) -> tuple[Detections, np.ndarray]:
    """Return the rows of all `parts` in descending score order, and the index of each row's part."""
    masks, scores, labels, limits = zip(*parts, strict=True)
    names = tuple(sorted({name for part_limits in limits for name in part_limits}))
    joined = Detections(RLE.cat(masks), torch.cat(scores), torch.cat(labels), names)
    order = joined.scores.argsort(descending=True, stable=True).numpy()
    return select_detections(joined, order), np.repeat(np.arange(len(parts)), list(map(len, scores)))[order]


def _merge_parts(parts: Sequence[Detections]) -> Detections:
    """Join the detections of tiles. The model's NMS has already decided between those of one tile."""
    detections, part_index = _sort_parts(parts)
    masks, labels = detections.masks, detections.labels.numpy()
    overlaps = first, second, _ = find_mask_overlaps(masks, masks, DUPLICATE_IOU, labels=(labels, labels))
    duplicates = overlaps.select_pairs(part_index[first] != part_index[second])
    return select_detections(detections, suppress_pairs(duplicates, len(labels)))
