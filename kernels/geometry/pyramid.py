"""Locations of a feature pyramid, as in csrc/core/assignment.h.

LEVELS is a constant tuple with each level's (stride, lower size bound, upper size bound). The image size is a
run-time argument, because it changes between batches. A `grid` is one level's (stride, row count, column
count, first location), and a `window` is a rectangle of its cells: (top row, left column, column count).
"""

import triton
import triton.language as tl

from cpseg_fast.kernels.common.primitives import clamp

STRIDE, LOWER_BOUND, UPPER_BOUND = map(tl.constexpr, range(3))  # indices into an element of LEVELS


@triton.jit
def _count_locations(height: tl.tensor, width: tl.tensor, stride: tl.tensor) -> tl.tensor:
    return ((height - 1) // stride + 1).to(tl.int64) * ((width - 1) // stride + 1)


@triton.jit
def get_level(level: tl.tensor, height: tl.tensor, width: tl.tensor, LEVELS: tl.constexpr) -> tl.tuple:
    """Return the grid of `level` and its lower and upper size bounds."""
    stride, start, total = tl.full((), 1, tl.int32), tl.full((), 0, tl.int64), tl.full((), 0, tl.int64)
    lower, upper = tl.full((), 0, tl.float64), tl.full((), 0, tl.float64)
    for i in tl.static_range(len(LEVELS)):
        stride = tl.where(level == i, LEVELS[i][STRIDE], stride)
        lower = tl.where(level == i, tl.full((), LEVELS[i][LOWER_BOUND], tl.float64), lower)
        upper = tl.where(level == i, tl.full((), LEVELS[i][UPPER_BOUND], tl.float64), upper)
        start = tl.where(level == i, total, start)
        total += _count_locations(height, width, LEVELS[i][STRIDE])
    return (stride, (height - 1) // stride + 1, (width - 1) // stride + 1, start), lower, upper


@triton.jit
def get_location_point(
    location: tl.tensor, height: tl.tensor, width: tl.tensor, LEVELS: tl.constexpr
) -> tl.tuple:
    """Return the integer x and y of `location`, an index among one image's locations."""
    stride, cell = tl.full(location.shape, LEVELS[0][STRIDE], tl.int32), location
    for i in tl.static_range(1, len(LEVELS)):
        location -= _count_locations(height, width, LEVELS[i - 1][STRIDE])
        stride = tl.where(location >= 0, LEVELS[i][STRIDE], stride)
        cell = tl.where(location >= 0, location, cell)
    column_count = (width - 1) // stride + 1
    row = cell // column_count
    return (cell - row * column_count) * stride + stride // 2, row * stride + stride // 2


@triton.jit
def _floor_to_cell(coordinate: tl.tensor, stride: tl.tensor, cell_count: tl.tensor) -> tl.tensor:
    """Return the last cell whose location is at or before `coordinate`, or else cell 0."""
    return clamp((coordinate - stride // 2) / stride, 0.0, (cell_count - 1).to(tl.float64)).to(tl.int32)


@triton.jit
def compute_window(grid: tl.tuple, box: tl.tuple) -> tl.tuple:
    """Return a window that contains all cells inside `box`, (x0, y0, x1, y1), and its cell count."""
    stride, row_count, column_count, _start = grid
    x0, y0, x1, y1 = box
    top, left = _floor_to_cell(y0, stride, row_count), _floor_to_cell(x0, stride, column_count)
    window_height = tl.maximum(_floor_to_cell(y1, stride, row_count) - top + 1, 1)
    window_width = tl.maximum(_floor_to_cell(x1, stride, column_count) - left + 1, 1)
    return (top, left, window_width), window_height.to(tl.int64) * window_width


@triton.jit
def get_window_locations(grid: tl.tuple, window: tl.tuple, cell: tl.tensor) -> tl.tuple:
    """Return the location index and the integer x and y of the window's cells with row-major index `cell`."""
    stride, _row_count, column_count, start = grid
    top, left, window_width = window
    window_row = cell // window_width
    row, column = top + window_row, left + (cell - window_row * window_width)
    return start + row * column_count + column, column * stride + stride // 2, row * stride + stride // 2
