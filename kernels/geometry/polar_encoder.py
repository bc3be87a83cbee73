"""Distances from origins to outlines along rays and within sectors, as in csrc/core/polar.h.

The loop over [origins, edges, rays] blocks runs in float32 and only selects each ray's farthest edge and each
sector's farthest vertex. Their distances are then computed once, in float64, because the crossing of a ray
with a nearly parallel edge is ill-conditioned.
"""

import triton
import triton.language as tl

from cpseg_fast.kernels.geometry.polar_tables import (
    EDGE_COLUMN_COUNT,
    END_X,
    END_Y,
    PI,
    START_X,
    START_Y,
    load_direction,
    load_relative_coordinate,
    split_float64,
)

MIN_DISTANCE = tl.constexpr(1e-6)
COLLINEAR_TOLERANCE = tl.constexpr(2.0**-24)  # in pixels, above the rounding error of the edge table


@triton.jit
def _project_point(x: tl.tensor, y: tl.tensor, direction_x: tl.tensor, direction_y: tl.tensor) -> tl.tuple:
    """Return the components of (x, y) along a direction and across it, positive toward greater angles."""
    return x * direction_x + y * direction_y, x * direction_y - y * direction_x


@triton.jit
def _compute_small_angle(across: tl.tensor, along: tl.tensor, distance: tl.tensor) -> tl.tensor:
    """Return a point's angle in degrees, within [-45, 45], by the arctangent series of the half angle."""
    tangent = tl.div_rn(across, distance + along)
    series = tl.full(tangent.shape, 0, tl.float32)
    for k in tl.static_range(15, 0, -2):
        series = 1 / k - tangent * tangent * series
    return (360 / PI) * tangent * series


@triton.jit
def _load_edges(
    edge_ptr: tl.tensor, origin_x: tl.tuple, origin_y: tl.tuple, mask: tl.tensor, DTYPE: tl.constexpr
) -> tl.tuple:
    """Return the start's and the end's x and y, relative to the origin."""
    return (
        load_relative_coordinate(edge_ptr + START_X, origin_x, mask, DTYPE),
        load_relative_coordinate(edge_ptr + START_Y, origin_y, mask, DTYPE),
        load_relative_coordinate(edge_ptr + END_X, origin_x, mask, DTYPE),
        load_relative_coordinate(edge_ptr + END_Y, origin_y, mask, DTYPE),
    )


@triton.jit
def _reduce_argmax(values: tl.tensor, edges: tl.tensor, is_valid: tl.tensor) -> tl.tuple:
    """Along axis 1, return the lowest of the `edges` with the maximum value, and whether that is positive."""
    max_value = tl.max(values, 1)
    edge = tl.min(tl.where(values == max_value[:, None, :], edges, (1 << 31) - 1), 1)
    return edge.to(tl.int64), is_valid & (max_value > 0)


@triton.jit
def _find_farthest_edges(
    edges_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    edge_count: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    ray_count: tl.tensor,
    HAS_SECTORS: tl.constexpr,
    BLOCK_EDGES: tl.constexpr,
    BLOCK_RAYS: tl.constexpr,
) -> tl.tuple:
    """Return (edge, is_found) of each ray's farthest crossing and of each sector's farthest vertex."""
    ray = tl.arange(0, BLOCK_RAYS)[None, None, :]
    ray_x, ray_y = load_direction(directions_ptr, 2 * ray, ray_count)
    next_x, next_y = load_direction(directions_ptr, 2 * ray + 2, ray_count)
    ray_x, ray_y, next_x, next_y = (
        ray_x.to(tl.float32),
        ray_y.to(tl.float32),
        next_x.to(tl.float32),
        next_y.to(tl.float32),
    )
    origin_x, origin_y = split_float64(x[:, None, None]), split_float64(y[:, None, None])
    max_crossing = tl.full((edge_count.shape[0], BLOCK_EDGES, BLOCK_RAYS), 0, tl.float32)
    crossing_edge = tl.full(max_crossing.shape, 0, tl.int32)
    max_squared_norm, vertex_edge = max_crossing, crossing_edge
    has_nan = tl.full((edge_count.shape[0], BLOCK_EDGES, 1), 0, tl.int32)

    last_edge, has_edges = (edge_count[:, None, None] - 1).to(tl.int32), edge_count[:, None, None] > 0
    block_start, max_edge_count = 0, tl.max(edge_count)
    while block_start < max_edge_count:
        # Lanes past the end repeat the last edge.
        edge = tl.minimum(block_start + tl.arange(0, BLOCK_EDGES)[None, :, None], last_edge)
        edge_ptr = edges_ptr[:, None, None] + EDGE_COLUMN_COUNT * edge.to(tl.int64)
        start_x, start_y, end_x, end_y = _load_edges(edge_ptr, origin_x, origin_y, has_edges, tl.float32)
        has_nan = tl.where(start_x == start_x, has_nan, 1)

        start_along, start_across = _project_point(start_x, start_y, ray_x, ray_y)
        end_along, end_across = _project_point(end_x, end_y, ray_x, ray_y)
        gap = start_across - end_across
        crossing = start_along + start_across / tl.where(gap == 0, 1.0, gap) * (end_along - start_along)
        is_farther = (start_across * end_across <= 0) & (crossing > max_crossing)
        max_crossing = tl.where(is_farther, crossing, max_crossing)
        crossing_edge = tl.where(is_farther, edge, crossing_edge)
        if HAS_SECTORS:
            squared_norm = start_x * start_x + start_y * start_y
            in_sector = (start_across >= 0) & (start_x * next_y - start_y * next_x <= 0)
            is_farther = in_sector & (squared_norm > max_squared_norm)
            max_squared_norm = tl.where(is_farther, squared_norm, max_squared_norm)
            vertex_edge = tl.where(is_farther, edge, vertex_edge)
        block_start += BLOCK_EDGES

    is_valid = (tl.max(has_nan, 1) == 0) & (edge_count > 0)[:, None]
    return _reduce_argmax(max_crossing, crossing_edge, is_valid), _reduce_argmax(
        max_squared_norm, vertex_edge, is_valid
    )


@triton.jit
def encode_outlines(
    edges_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    first_edge: tl.tensor,
    edge_count: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    ray_count: tl.tensor,
    HAS_SECTORS: tl.constexpr,
    BLOCK_EDGES: tl.constexpr,
    BLOCK_RAYS: tl.constexpr,
) -> tl.tuple:
    """Return the distances and offsets [origins, BLOCK_RAYS] from each float64 (x, y) to its edges."""
    edges_ptr += EDGE_COLUMN_COUNT * first_edge
    crossings, vertices = _find_farthest_edges(
        edges_ptr, directions_ptr, edge_count, x, y, ray_count, HAS_SECTORS, BLOCK_EDGES, BLOCK_RAYS
    )
    ray = tl.arange(0, BLOCK_RAYS)[None, :]
    origin_x, origin_y = split_float64(x[:, None]), split_float64(y[:, None])

    edge, has_crossing = crossings
    edge_ptr = edges_ptr[:, None] + EDGE_COLUMN_COUNT * edge
    start_x, start_y, end_x, end_y = _load_edges(edge_ptr, origin_x, origin_y, has_crossing, tl.float64)
    ray_x, ray_y = load_direction(directions_ptr, 2 * ray, ray_count)
    start_along, start_across = _project_point(start_x, start_y, ray_x, ray_y)
    end_along, end_across = _project_point(end_x, end_y, ray_x, ray_y)
    gap = start_across - end_across
    # The clamp applies where float32 put a vertex on the other side of the ray.
    fraction = tl.minimum(tl.maximum(start_across / tl.where(gap == 0, 1.0, gap), 0.0), 1.0)
    crossing = start_along + fraction * (end_along - start_along)
    crossing = tl.where(tl.abs(gap) < COLLINEAR_TOLERANCE, tl.maximum(start_along, end_along), crossing)
    distance = tl.where(has_crossing, tl.maximum(crossing.to(tl.float32), 0.0), 0.0)

    offset = tl.zeros_like(distance)
    if HAS_SECTORS:
        # Distance is convex along an edge, so a sector's farthest point is a vertex or on one of its rays.
        edge, has_vertex = vertices
        edge_ptr = edges_ptr[:, None] + EDGE_COLUMN_COUNT * edge
        vertex_x = load_relative_coordinate(edge_ptr + START_X, origin_x, has_vertex, tl.float64)
        vertex_y = load_relative_coordinate(edge_ptr + START_Y, origin_y, has_vertex, tl.float64)
        squared_norm = (vertex_x * vertex_x + vertex_y * vertex_y).to(tl.float32)
        vertex_distance = tl.sqrt_rn(tl.where(has_vertex, squared_norm, 0.0))
        middle_x, middle_y = load_direction(directions_ptr, 2 * ray + 1, ray_count)
        along, across = _project_point(vertex_x, vertex_y, middle_x, middle_y)
        angle = _compute_small_angle(across.to(tl.float32), along.to(tl.float32), vertex_distance)

        half_width = tl.div_rn(180.0, ray_count.to(tl.float32))
        next_ray = tl.broadcast_to(tl.where(ray + 1 < ray_count, ray + 1, 0), distance.shape)
        next_distance = tl.gather(distance, next_ray, 1)
        border_distance = tl.maximum(distance, next_distance)
        offset = tl.where(distance >= next_distance, -half_width, half_width)
        angle = tl.minimum(tl.maximum(angle, -half_width), half_width)
        offset = tl.where(vertex_distance > border_distance, angle, offset)
        distance = tl.maximum(vertex_distance, border_distance)
        offset = tl.where(distance > MIN_DISTANCE, offset, 0.0)
    return tl.maximum(distance, MIN_DISTANCE), offset
