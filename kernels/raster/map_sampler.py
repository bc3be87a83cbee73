"""Device functions that threshold an upsampled map: logits, a sum of prototypes or a box-relative mask.

A program loads or computes a tile of cells once, and its pixels gather their four cells from that tile.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from cpseg_fast.kernels.common.primitives import clamp
from cpseg_fast.kernels.raster.edge_crossings import BAND_ROWS, pack_words
from cpseg_fast.kernels.raster.outline import PixelBox
from cpseg_fast.kernels.raster.sampling import Axis, Map, clamp_logits, compute_tap, load_tile

# A tile also has half as many columns as a strip, so at a stride of 3 or more a band needs one tile.
TILE_ROWS = tl.constexpr(32)
UNROLLED_CHANNELS = tl.constexpr(4)  # loads of prototypes that are in flight together


class Cells(NamedTuple):
    """An instance's map: channel `instance` of the maps or, with coefficients, a weighted sum of channels."""

    first_map: Map
    channel_count: tl.tensor
    channel_stride: tl.tensor
    instance: tl.tensor
    coefficients_ptr: tl.tensor  # [N,C] or None
    coefficient_row_stride: tl.tensor
    coefficient_stride: tl.tensor


class MapSource(NamedTuple):
    cells: Cells
    y: Axis  # If it has more cells than the map, the others are a border of zeros.
    x: Axis
    box: PixelBox
    threshold: tl.tensor


@triton.jit
def _compute_cells(source: MapSource, y: tl.tensor, x: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return the clamped float32 cells at rows `y` and columns `x`, and 0 where `mask` is false."""
    cells = source.cells
    maps = cells.first_map
    border = (source.y.cell_count - maps.height) // 2
    y, x = y - border, x - border
    mask &= (y >= 0) & (y < maps.height) & (x >= 0) & (x < maps.width)
    cell_ptr = maps.ptr + y.to(tl.int64) * maps.row_stride + x.to(tl.int64) * maps.column_stride
    if cells.coefficients_ptr is None:
        values = load_tile(cell_ptr + cells.instance * cells.channel_stride, mask)
    else:
        weights_ptr = cells.coefficients_ptr + cells.instance * cells.coefficient_row_stride
        values, channel = tl.full(cell_ptr.shape, 0, tl.float32), tl.full((), 0, tl.int64)
        while channel < cells.channel_count:
            for _ in tl.static_range(UNROLLED_CHANNELS):
                is_valid = channel < cells.channel_count
                weight = tl.load(weights_ptr + channel * cells.coefficient_stride, mask=is_valid, other=0)
                prototype = load_tile(
                    cell_ptr + channel * cells.channel_stride, tl.where(is_valid, mask, False)
                )
                values += weight.to(tl.float32) * prototype.to(tl.float32)
                channel += 1
    return clamp_logits(values)


@triton.jit
def _interpolate_tile(
    tile: tl.tensor, before: tl.tensor, after: tl.tensor, weight: tl.tensor, AXIS: tl.constexpr
) -> tl.tensor:
    """Interpolate `tile` along AXIS. A pixel whose cells are not in the tile gets an arbitrary value."""
    zeros = tl.full((1, tile.shape[1]) if AXIS == 0 else (tile.shape[0], 1), 0, tl.int32)
    a = tl.gather(tile, tl.expand_dims(before & (tile.shape[AXIS] - 1), 1 - AXIS) + zeros, AXIS)
    b = tl.gather(tile, tl.expand_dims(after & (tile.shape[AXIS] - 1), 1 - AXIS) + zeros, AXIS)
    return a + tl.expand_dims(weight, 1 - AXIS) * (b - a)


@triton.jit
def _threshold_pixels(source: MapSource, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Return whether each pixel [rows,columns] is set. One outside the box takes the nearest one's value."""
    TILE_COLUMNS: tl.constexpr = column.shape[0] // 2
    box, y_axis, x_axis = source.box, source.y, source.x
    above, below, weight_y = compute_tap(clamp(row, box.top, box.bottom - 1), y_axis)
    left, right, weight_x = compute_tap(clamp(column, box.left, box.right - 1), x_axis)
    first_y, last_y, last_x = tl.min(above), tl.max(below), tl.max(right)
    pixels = tl.full((row.shape[0], column.shape[0]), 0, tl.int1)
    # Each tile starts at the first cell of the first pixel that the previous tile did not cover.
    tile_x = tl.min(left)
    while tile_x <= last_x:
        x, tile_y = tile_x + tl.arange(0, TILE_COLUMNS)[None, :], first_y
        covers_column = (left >= tile_x) & (right < tile_x + TILE_COLUMNS)
        while tile_y <= last_y:
            y = tile_y + tl.arange(0, TILE_ROWS)[:, None]
            tile = _compute_cells(source, y, x, (y <= last_y) & (x <= last_x))
            lines = _interpolate_tile(tile, left - tile_x, right - tile_x, weight_x, 1)
            samples = _interpolate_tile(lines, above - tile_y, below - tile_y, weight_y, 0)
            covers_row = (above >= tile_y) & (below < tile_y + TILE_ROWS)
            pixels |= covers_row[:, None] & covers_column[None, :] & (samples > source.threshold)
            tile_y = tl.min(tl.where(below >= tile_y + TILE_ROWS, above, last_y + 1))
        tile_x = tl.min(tl.where(right >= tile_x + TILE_COLUMNS, left, last_x + 1))
    return pixels


@triton.jit
def compute_map_pixels(source: MapSource, left: tl.tensor, top: tl.tensor, in_bounds: tl.tensor) -> tl.tensor:
    """`COMPUTE_PIXELS` of the dense writer."""
    box = source.box
    row, column = top + tl.arange(0, BAND_ROWS), left + tl.arange(0, in_bounds.shape[1])
    is_row_inside, is_column_inside = (
        (box.top <= row) & (row < box.bottom),
        (box.left <= column) & (column < box.right),
    )
    return _threshold_pixels(source, row, column) & is_row_inside[:, None] & is_column_inside[None, :]


@triton.jit
def compute_map_words(
    source: MapSource, left: tl.tensor, top: tl.tensor, row_count: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """`COMPUTE_WORDS` of the RLE encoder. No row is skipped, so all columns have the same `top`."""
    pixels = _threshold_pixels(source, tl.min(top) + tl.arange(0, ROWS), left + tl.arange(0, top.shape[0]))
    return pack_words(pixels), top + BAND_ROWS


@triton.jit
def find_map_rows(source: MapSource, box: PixelBox, left: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """A sample never exceeds its cells, so only rows next to a cell above the threshold can be set."""
    TILE_COLUMNS: tl.constexpr = COLUMNS // 2
    y_axis = source.y
    first_x, _after, _weight = compute_tap(left, source.x)
    _before, last_x, _weight = compute_tap(tl.minimum(left + COLUMNS, box.right) - 1, source.x)
    first_y, _after, _weight = compute_tap(box.top, y_axis)
    _before, last_y, _weight = compute_tap(box.bottom - 1, y_axis)

    min_y = tl.full((2 * TILE_ROWS, TILE_COLUMNS), 0, tl.int32) + y_axis.cell_count
    max_y = tl.full((2 * TILE_ROWS, TILE_COLUMNS), -1, tl.int32)
    while first_x <= last_x:
        x = first_x + tl.arange(0, TILE_COLUMNS)[None, :]
        block_y = first_y
        while block_y <= last_y:
            y = block_y + tl.arange(0, 2 * TILE_ROWS)[:, None]
            mask = (x <= last_x) & (y <= last_y)
            is_above = mask & (_compute_cells(source, y, x, mask) > source.threshold)
            min_y = tl.where(is_above, tl.minimum(min_y, y), min_y)
            max_y = tl.where(is_above, tl.maximum(max_y, y), max_y)
            block_y += 2 * TILE_ROWS
        first_x += TILE_COLUMNS
    first_cell, last_cell = tl.min(min_y), tl.max(max_y)

    # The rows that sample strictly between `first_cell - 1` and `last_cell + 1`, with margins for rounding in
    # cells and in pixels. Rows beyond the map's border sample its first or last cell.
    margin = (tl.abs(y_axis.offset) + y_axis.cell_count) * 1e-6
    low, high = box.top.to(tl.float32), box.bottom.to(tl.float32)
    top = clamp((first_cell - 0.5 - y_axis.offset - margin) / y_axis.scale - 2, low, high).to(tl.int32)
    bottom = clamp((last_cell + 1.5 - y_axis.offset + margin) / y_axis.scale + 2, low, high).to(tl.int32)
    bottom = tl.where(last_cell == y_axis.cell_count - 1, box.bottom, bottom)
    return tl.where(first_cell == 0, box.top, top), tl.where(last_cell < 0, 0, bottom)
