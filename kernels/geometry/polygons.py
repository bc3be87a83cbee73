"""Device functions that traverse outlines.

`polygons` is the tuple `(points_ptr, part_starts_ptr, instance_starts_ptr, holes_ptr)`. Each row of a block
is one instance.
"""

import triton
import triton.language as tl

from cpseg_fast import checks

MAX_COORDINATE = tl.constexpr(float(checks.MAX_COORDINATE))


@triton.jit
def load_points(
    points_ptr: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    point_stride: tl.tensor = 2,
    axis_stride: tl.tensor = 1,
) -> tl.tuple:
    """Return x and y, clamped and in float64, and whether both were finite."""
    x_ptr = points_ptr + index * point_stride
    x = _convert_to_float64(tl.load(x_ptr, mask=mask, other=0))
    y = _convert_to_float64(tl.load(x_ptr + axis_stride, mask=mask, other=0))
    is_finite = (x - x) + (y - y) == 0
    x = tl.minimum(tl.maximum(tl.where(is_finite, x, 0.0), -MAX_COORDINATE), MAX_COORDINATE)
    y = tl.minimum(tl.maximum(tl.where(is_finite, y, 0.0), -MAX_COORDINATE), MAX_COORDINATE)
    return x, y, is_finite


@triton.jit
def _convert_to_float64(value: tl.tensor) -> tl.tensor:
    return value if value.dtype == tl.float64 else value.to(tl.float32).to(tl.float64)


@triton.jit
def load_part_range(polygons: tl.tuple, instance: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Return the half-open range of each instance's parts."""
    _points_ptr, _part_starts_ptr, instance_starts_ptr, _holes_ptr = polygons
    start_ptr = instance_starts_ptr + instance
    return tl.load(start_ptr, mask=mask, other=0), tl.load(start_ptr + 1, mask=mask, other=0)


@triton.jit
def load_point_range(polygons: tl.tuple, first_part: tl.tensor, end_part: tl.tensor) -> tl.tuple:
    """Return the first point and the point count of the parts in `[first_part, end_part)`."""
    _points_ptr, part_starts_ptr, _instance_starts_ptr, _holes_ptr = polygons
    first_point = tl.load(part_starts_ptr + first_part)
    return first_point, tl.load(part_starts_ptr + end_part) - first_point


@triton.jit
def compute_point_bounds(
    points_ptr: tl.tensor,
    first_point: tl.tensor,
    point_count: tl.tensor,
    POINTS: tl.constexpr,
    point_stride: tl.tensor = 2,
    axis_stride: tl.tensor = 1,
) -> tl.tuple:
    """Return x0, y0, x1, y1 of each range of points, and whether it is non-empty and finite."""
    x0 = tl.full((first_point.shape[0], POINTS), MAX_COORDINATE, tl.float64)
    y0, x1, y1 = x0, -x0, -x0
    non_finite = tl.full(x0.shape, 0, tl.int32)
    block_start, max_count = tl.full((), 0, tl.int64), tl.max(point_count)
    while block_start < max_count:
        offsets = block_start + tl.arange(0, POINTS)[None, :]
        # Lanes past the end repeat the last point.
        index = first_point[:, None] + tl.minimum(offsets, point_count[:, None] - 1)
        x, y, is_finite = load_points(
            points_ptr, index, (point_count > 0)[:, None], point_stride, axis_stride
        )
        x0, y0, x1, y1 = tl.minimum(x0, x), tl.minimum(y0, y), tl.maximum(x1, x), tl.maximum(y1, y)
        non_finite = tl.where(is_finite, non_finite, 1)
        block_start += POINTS
    is_valid = (point_count > 0) & (tl.max(non_finite, 1) == 0)
    return tl.min(x0, 1), tl.min(y0, 1), tl.max(x1, 1), tl.max(y1, 1), is_valid


@triton.jit
def compute_bounding_box(
    polygons: tl.tuple, first_part: tl.tensor, end_part: tl.tensor, POINTS: tl.constexpr
) -> tl.tuple:
    """`compute_point_bounds` of the parts in `[first_part, end_part)`."""
    points_ptr, _part_starts_ptr, _instance_starts_ptr, _holes_ptr = polygons
    first_point, point_count = load_point_range(polygons, first_part, end_part)
    return compute_point_bounds(points_ptr, first_point, point_count, POINTS)


@triton.jit
def get_next_edges(
    polygons: tl.tuple, part: tl.tensor, end_part: tl.tensor, edge_offset: tl.tensor, EDGES: tl.constexpr
) -> tl.tuple:
    """Select up to EDGES edges of each row's `part`, starting at `edge_offset` within it.

    Returns the edges' start points, end points and mask, each [rows,EDGES]; then, for each row, whether the
    block completes its part, and the next `edge_offset`.
    """
    _points_ptr, part_starts_ptr, _instance_starts_ptr, _holes_ptr = polygons
    is_active = part < end_part
    first_point = tl.load(part_starts_ptr + part, mask=is_active, other=0)
    end_point = tl.load(part_starts_ptr + part + 1, mask=is_active, other=0)
    start = (first_point + edge_offset)[:, None] + tl.arange(0, EDGES)[None, :]
    end = tl.where(start + 1 < end_point[:, None], start + 1, first_point[:, None])
    is_complete = is_active & (first_point + edge_offset + EDGES >= end_point)
    return start, end, start < end_point[:, None], is_complete, tl.where(is_complete, 0, edge_offset + EDGES)


@triton.jit
def compute_centroid(
    polygons: tl.tuple, part: tl.tensor, end_part: tl.tensor, tolerance: tl.tensor, EDGES: tl.constexpr
) -> tl.tuple:
    """Return the centroid of the parts less the holes, or the mean vertex if `2 * area <= tolerance`."""
    points_ptr, _part_starts_ptr, _instance_starts_ptr, holes_ptr = polygons
    first_point, point_count = load_point_range(polygons, part, end_part)
    # Coordinates relative to the first point keep the sums small.
    anchor_x, anchor_y, _is_finite = load_points(points_ptr, first_point, point_count > 0)
    zero = tl.full(part.shape, 0, tl.float64)
    area, moment_x, moment_y = zero, zero, zero
    part_area, part_x, part_y = zero, zero, zero
    sum_x, sum_y = zero, zero
    edge_offset = tl.full(part.shape, 0, tl.int64)
    while tl.max(end_part - part) > 0:
        start, end, mask, is_complete, edge_offset = get_next_edges(
            polygons, part, end_part, edge_offset, EDGES
        )
        ax, ay, _a = load_points(points_ptr, start, mask)
        bx, by, _b = load_points(points_ptr, end, mask)
        ax, ay = tl.where(mask, ax - anchor_x[:, None], 0.0), tl.where(mask, ay - anchor_y[:, None], 0.0)
        bx, by = bx - anchor_x[:, None], by - anchor_y[:, None]
        cross = ax * by - ay * bx
        part_area += tl.sum(cross, 1)
        part_x += tl.sum((ax + bx) * cross, 1)
        part_y += tl.sum((ay + by) * cross, 1)
        sum_x += tl.sum(ax, 1)
        sum_y += tl.sum(ay, 1)

        # A part counts positively and a hole negatively, for either winding order.
        is_hole = tl.load(holes_ptr + part, mask=is_complete, other=0) != 0
        sign = tl.where(is_complete & (part_area != 0), tl.where((part_area < 0) == is_hole, 1.0, -1.0), 0.0)
        area += sign * part_area
        moment_x += sign * part_x
        moment_y += sign * part_y
        part_area = tl.where(is_complete, 0.0, part_area)
        part_x, part_y = tl.where(is_complete, 0.0, part_x), tl.where(is_complete, 0.0, part_y)
        part += is_complete.to(tl.int64)
    has_area = area > tolerance
    divisor = tl.where(has_area, 3 * area, tl.maximum(point_count, 1).to(tl.float64))
    return (
        anchor_x + tl.where(has_area, moment_x, sum_x) / divisor,
        anchor_y + tl.where(has_area, moment_y, sum_y) / divisor,
    )
