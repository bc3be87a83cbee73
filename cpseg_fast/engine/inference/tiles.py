"""The geometry of tiles. "Input pixels" are those of the resized image, which is never materialized."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from cpseg_fast import RLE
from cpseg_fast.models import Model, ResizeInfo
from cpseg_fast.structures import ragged

MIN_TILE_SIZE = 64
DEFAULT_TILE_SIZE = 1024
MAX_AUTOMATIC_TILE_SIZE = 2048  # an image of at most this side's square in area is not tiled
MIN_OBJECT_LENGTH = 64
CONTEXT_PIXELS = 32  # between a tile's edge and the objects that the tile is responsible for
MIN_ALIGNMENT = 32  # the coarsest stride of most backbones
NEGLIGIBLE_SHIFT = 0.02  # input pixels


class Span(NamedTuple):
    """A tile's extent along one axis, in original pixels. The cores of an image's spans partition it."""

    start: int
    stop: int
    input_length: int
    core_start: float
    core_stop: float


class Tile(NamedTuple):
    rows: Span
    columns: Span

    @classmethod
    def from_box(cls, box: Sequence[float], resize_info: ResizeInfo) -> "Tile":
        """Return the part of the image under `box`, which is (x0, y0, x1, y1) in original pixels."""
        spans = []
        for axis, length, input_length in zip(
            (1, 0), resize_info.original_size, resize_info.input_size, strict=True
        ):
            start = min(max(math.ceil(box[axis]), 0), length - 1)
            stop = min(max(math.floor(box[axis + 2]), start + 1), length)
            spans.append(
                Span(start, stop, max(1, round((stop - start) * input_length / length)), start, stop)
            )
        return cls(*spans)

    def get_resize_info(self) -> ResizeInfo:
        rows, columns = self
        size = rows.stop - rows.start, columns.stop - columns.start
        return ResizeInfo(size, (rows.input_length, columns.input_length))

    def get_box(self) -> np.ndarray:
        return np.array([self.columns.start, self.rows.start, self.columns.stop, self.rows.stop])

    def get_core(self) -> np.ndarray:
        rows, columns = self
        return np.array([columns.core_start, rows.core_start, columns.core_stop, rows.core_stop])

    def crop_image(self, image: Tensor) -> Tensor:
        """Return a view of the [C,H,W] `image`."""
        return image[:, self.rows.start : self.rows.stop, self.columns.start : self.columns.stop]

    def contains_centers(self, boxes: np.ndarray, tolerance: np.ndarray | float = 0) -> np.ndarray:
        """Return bool [N]: whether the center of each of `boxes` [N,4] is within `tolerance` of the core."""
        centers, core = (boxes[:, :2] + boxes[:, 2:]) / 2, self.get_core()
        return ((centers >= core[:2] - tolerance) & (centers < core[2:] + tolerance)).all(1)

    def translate_masks(self, masks: RLE, image_size: tuple[int, int]) -> RLE:
        """Return CPU `masks` of the tile's size on a canvas of `image_size`."""
        top, left, height = self.rows.start, self.columns.start, image_size[0]
        tile_height = self.rows.stop - top
        if tile_height == height:
            return RLE(masks.bounds + left * height, masks.starts, image_size)
        # A run that wraps around the tile's bottom edge becomes one run in each column.
        begins, ends = masks.bounds.view(-1, 2).unbind(1)
        first_columns = begins // tile_height
        column_counts = (ends - 1) // tile_height - first_columns + 1
        run, columns = ragged.expand_ranges(first_columns, column_counts)
        rows = (masks.bounds.view(-1, 2)[run] - tile_height * columns[:, None]).clamp(0, tile_height)
        bounds = rows + (top + height * (left + columns[:, None]))
        return RLE(bounds.flatten(), 2 * ragged.compute_starts(column_counts)[masks.starts // 2], image_size)


@dataclass(frozen=True)
class TileLayout:
    """How a model's input is divided. Lengths are in input pixels."""

    size: int
    overlap: int
    alignment: int  # of tile origins, so that the network samples a tile as it samples the whole image
    max_size: int  # of any input, including the extra tile for an object that exceeds the overlap
    limits_sides: bool  # `max_size` limits each side, and not only the area

    @classmethod
    def from_model(cls, model: Model, object_length: float, tile_size: int | None) -> "TileLayout":
        """Return the layout for objects of up to `object_length`, with the user's `tile_size` if not None."""
        config = model.config
        overlap = math.ceil(max(object_length, MIN_OBJECT_LENGTH)) + 2 * CONTEXT_PIXELS
        max_size = tile_size or model.max_tile_size or MAX_AUTOMATIC_TILE_SIZE
        size = tile_size or min(max(DEFAULT_TILE_SIZE, 3 * overlap), max_size)
        backbone_stride = {"small": 1 << len(config.stage_widths), "hourglass104": 128}.get(
            config.backbone, 1
        )
        alignment = max(MIN_ALIGNMENT, config.strides[-1], backbone_stride)
        return cls(size, overlap, alignment, max_size, tile_size is not None)

    def needs_tiles(self, resize_info: ResizeInfo) -> bool:
        if self.limits_sides:
            return max(resize_info.input_size) > self.max_size
        return math.prod(resize_info.input_size) > self.max_size**2

    def plan_tiles(self, resize_info: ResizeInfo, size: int | None = None) -> list[Tile]:
        """Return overlapping tiles that cover the image in row-major order. `size` can make them smaller."""
        size = min(size or self.size, self.size)
        rows, columns = (
            self._plan_spans(length, input_length, size)
            for length, input_length in zip(resize_info.original_size, resize_info.input_size, strict=True)
        )
        return [Tile(row, column) for row in rows for column in columns]

    def _plan_spans(self, length: int, input_length: int, size: int) -> list[Span]:
        if input_length <= size:
            return [Span(0, length, input_length, 0, length)]
        ratio, overlap = length / input_length, min(self.overlap, size // 2)
        alignment = min(self.alignment, 1 << (size.bit_length() - 3))

        def select_exact(candidates: range) -> int:
            """A tile is resized like the whole image if its edges fall on edges of the original pixels."""
            return min(candidates, key=lambda x: max(abs(round(x * ratio) / ratio - x), NEGLIGIBLE_SHIFT))

        size, starts = select_exact(range(size, size - size // 16, -1)), [0]
        step = (size - overlap) // alignment * alignment
        while starts[-1] + size < input_length:
            starts.append(select_exact(range(starts[-1] + step, starts[-1] + 3 * step // 4, -alignment)))
        seams = [(previous + size + start) / 2 * ratio for previous, start in pairwise(starts)]
        spans = []
        for input_start, core in zip(starts, pairwise([0, *seams, length]), strict=True):
            start = min(round(input_start * ratio), length - 1)
            stop = length if input_start == starts[-1] else min(start + max(1, round(size * ratio)), length)
            spans.append(Span(start, stop, min(size, input_length - input_start), *core))
        return spans


def sample_tiles(tiles: Sequence[Tile], count: int) -> list[Tile]:
    """Return at most `count` of `tiles`, evenly spaced."""
    count = min(count, len(tiles))
    return [tiles[(2 * index + 1) * len(tiles) // (2 * count)] for index in range(count)]
