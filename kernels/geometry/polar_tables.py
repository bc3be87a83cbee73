"""The edge table and the direction table that the polar encoder reads. One launch builds both.

The edge table [V,4] holds each vertex and its successor as float pairs: an int64 that packs a float32 value
and its float32 remainder, about 48 bits of precision. The direction table [2 * rays, 2] holds float64 unit
vectors: row 2k for ray k, and row 2k + 1 for the middle of sector k.
"""

import math

import triton
import triton.language as tl

from cpseg_fast.kernels.common.primitives import get_block_offsets, lower_bound
from cpseg_fast.kernels.geometry.polygons import load_points

START_X, START_Y, END_X, END_Y, EDGE_COLUMN_COUNT = map(tl.constexpr, range(5))
DIRECTION_BLOCK_SIZE = tl.constexpr(128)
PI = tl.constexpr(math.pi)


@triton.jit
def split_float64(value: tl.tensor) -> tl.tuple:
    """Return `value` rounded to float32, and the float32 remainder."""
    high = value.to(tl.float32)
    return high, (value - high.to(tl.float64)).to(tl.float32)


@triton.jit
def _store_float_pair(pair_ptr: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    high, low = split_float64(value)
    high, low = high.to(tl.int32, bitcast=True).to(tl.int64), low.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.store(pair_ptr, high << 32 | low, mask=mask)


@triton.jit
def load_relative_coordinate(
    pair_ptr: tl.tensor, origin: tl.tuple, mask: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Return a coordinate of the edge table minus `origin`, a result of `split_float64`, in `DTYPE`."""
    pair = tl.load(pair_ptr, mask=mask, other=0)
    high = (pair >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    low = pair.to(tl.int32).to(tl.float32, bitcast=True)
    origin_high, origin_low = origin
    return (high.to(DTYPE) - origin_high.to(DTYPE)) + (low.to(DTYPE) - origin_low.to(DTYPE))


@triton.jit
def load_direction(directions_ptr: tl.tensor, half_step: tl.tensor, ray_count: tl.tensor) -> tl.tuple:
    """Return the x and y of the direction table's rows `half_step`. Rows past the end read row 0."""
    direction_ptr = directions_ptr + 2 * tl.where(half_step < 2 * ray_count, half_step, 0)
    return tl.load(direction_ptr), tl.load(direction_ptr + 1)


@triton.jit
def _compute_quarter_sine(n: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Return sin(90 degrees * n / d): exactly 0 or 1 on the axes, and equal to the cosine on the diagonals.

    A Taylor series replaces `tl.sin`, whose argument reduction needs an array in local memory.
    """
    phase = d - tl.abs((n + d) % (4 * d) - 2 * d)
    angle = phase.to(tl.float64) * (PI / 2) / d.to(tl.float64)
    squared_angle = angle * angle
    series = tl.full(angle.shape, 1, tl.float64)
    for k in tl.static_range(22, 0, -2):
        series = 1 - squared_angle * (1 / (k * (k + 1))) * series
    return tl.where(tl.abs(phase) == d, (phase // d).to(tl.float64), angle * series)


@triton.jit
def build_polar_tables(
    edges_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    polygons: tl.tuple,
    part_count: tl.tensor,
    vertex_count: tl.tensor,
    ray_count: tl.tensor,
    BLOCK_VERTICES: tl.constexpr,
) -> None:
    """Write this program's rows of the edge table and, in program 0, the direction table.

    Coordinates are clamped. A vertex that is not finite gets a START_X of NaN.
    """
    points_ptr, part_starts_ptr, _instance_starts_ptr, _holes_ptr = polygons
    vertex = get_block_offsets(BLOCK_VERTICES)
    mask, zero = vertex < vertex_count, tl.zeros_like(vertex)
    part = lower_bound(part_starts_ptr + 1, zero, tl.where(mask, zero + part_count - 1, 0), vertex + 1)
    part_start = tl.load(part_starts_ptr + part, mask=mask, other=0)
    part_end = tl.load(part_starts_ptr + part + 1, mask=mask, other=0)
    start_x, start_y, is_finite = load_points(points_ptr, vertex, mask)
    end_x, end_y, _ = load_points(points_ptr, tl.where(vertex + 1 < part_end, vertex + 1, part_start), mask)
    edge_ptr = edges_ptr + EDGE_COLUMN_COUNT * vertex
    _store_float_pair(edge_ptr + START_X, tl.where(is_finite, start_x, float("nan")), mask)
    _store_float_pair(edge_ptr + START_Y, start_y, mask)
    _store_float_pair(edge_ptr + END_X, end_x, mask)
    _store_float_pair(edge_ptr + END_Y, end_y, mask)

    block_start = tl.where(tl.program_id(0) == 0, 0, 2 * ray_count)
    while block_start < 2 * ray_count:
        half_step = block_start + tl.arange(0, DIRECTION_BLOCK_SIZE)
        for axis in tl.static_range(2):
            component = _compute_quarter_sine(2 * half_step + axis * ray_count, ray_count)
            tl.store(directions_ptr + 2 * half_step + axis, component, mask=half_step < 2 * ray_count)
        block_start += DIRECTION_BLOCK_SIZE
