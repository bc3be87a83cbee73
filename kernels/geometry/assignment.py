"""Assigns pyramid locations to instances. Each instance visits only the cells around its centroid."""

import triton
import triton.language as tl

from cpseg_fast.kernels.common.launch import define_kernel
from cpseg_fast.kernels.common.primitives import get_block_offsets
from cpseg_fast.kernels.geometry.polar_tables import build_polar_tables
from cpseg_fast.kernels.geometry.polygons import compute_bounding_box, compute_centroid, load_part_range
from cpseg_fast.kernels.geometry.positive_set import (
    AREA,
    CENTER_X,
    CENTER_Y,
    CHUNK_SIZE,
    GEOMETRY_COLUMN_COUNT,
    UNASSIGNED,
    X0,
    X1,
    Y0,
    Y1,
    AssignmentWorkspace,
)
from cpseg_fast.kernels.geometry.pyramid import compute_window, get_level, get_window_locations

BACKGROUND_LABEL, IGNORED_LABEL = tl.constexpr(-1), tl.constexpr(-2)
BLOCK_CELLS = tl.constexpr(128)
BLOCK_EDGES = tl.constexpr(128)


@triton.jit
def _round_centroid(coordinate: tl.tensor) -> tl.tensor:
    """Round to a multiple of 2^-20, ties to even, to remove the summation error of a symmetric shape."""
    return ((coordinate * 2.0**20 + 1.5 * 2.0**52) - 1.5 * 2.0**52) * 2.0**-20


@define_kernel("location_labels_ptr")
def init_assignment_kernel(
    location_labels_ptr: tl.tensor,
    workspace: AssignmentWorkspace,
    labels_ptr: tl.tensor,
    image_index_ptr: tl.tensor,
    crowd_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    polygons: tl.tuple,
    instance_count: tl.int64,
    part_count: tl.int64,
    vertex_count: tl.int64,
    batch_size: tl.int64,
    location_count: tl.int64,
    ray_count: tl.int32,
    BLOCK_INSTANCES: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    BLOCK_VERTICES: tl.constexpr,
) -> None:
    """Clear the locations, build the polar encoder's tables and compute each instance's geometry."""
    total_locations = batch_size.to(tl.int64) * location_count
    location, chunk = get_block_offsets(BLOCK_CHUNKS * CHUNK_SIZE), get_block_offsets(BLOCK_CHUNKS)
    tl.store(location_labels_ptr + location, BACKGROUND_LABEL, mask=location < total_locations)
    tl.store(workspace.owners_ptr + location, UNASSIGNED, mask=location < total_locations)
    tl.store(workspace.chunk_counts_ptr + chunk, 0, mask=chunk * CHUNK_SIZE < total_locations)
    build_polar_tables(
        edges_ptr, directions_ptr, polygons, part_count, vertex_count, ray_count, BLOCK_VERTICES
    )

    if tl.program_id(0).to(tl.int64) * BLOCK_INSTANCES < instance_count:
        instance = get_block_offsets(BLOCK_INSTANCES)
        mask = instance < instance_count
        image = tl.load(image_index_ptr + instance, mask=mask, other=-1)
        label = tl.load(labels_ptr + instance, mask=mask, other=-1)
        in_range = (image >= 0) & (image < batch_size) & (label >= 0)
        first_part, end_part = load_part_range(polygons, instance, in_range)
        x0, y0, x1, y1, is_valid = compute_bounding_box(polygons, first_part, end_part, BLOCK_EDGES)
        # Rounding can give collinear points an area up to this tolerance.
        area_tolerance = 1e-10 * ((x1 - x0) * (x1 - x0) + (y1 - y0) * (y1 - y0))
        center_x, center_y = compute_centroid(polygons, first_part, end_part, area_tolerance, BLOCK_EDGES)
        geometry_ptr = workspace.geometry_ptr + instance * GEOMETRY_COLUMN_COUNT
        tl.store(geometry_ptr + X0, x0, mask=mask)
        tl.store(geometry_ptr + Y0, y0, mask=mask)
        tl.store(geometry_ptr + X1, x1, mask=mask)
        tl.store(geometry_ptr + Y1, y1, mask=mask)
        tl.store(geometry_ptr + CENTER_X, _round_centroid(center_x), mask=mask)
        tl.store(geometry_ptr + CENTER_Y, _round_centroid(center_y), mask=mask)
        tl.store(geometry_ptr + AREA, tl.where(is_valid, (x1 - x0) * (y1 - y0), -1.0), mask=mask)
        if crowd_ptr is not None:
            is_valid &= tl.load(crowd_ptr + instance, mask=mask, other=0) == 0
        tl.store(workspace.positive_counts_ptr + instance, tl.where(is_valid, 0, -1), mask=mask)


@define_kernel()
def assign_locations_kernel(
    location_labels_ptr: tl.tensor,
    workspace: AssignmentWorkspace,
    image_index_ptr: tl.tensor,
    crowd_ptr: tl.tensor,
    instance_count: tl.int64,
    location_count: tl.int64,
    height: tl.int32,
    width: tl.int32,
    radius: tl.float64,
    LEVELS: tl.constexpr,
    BLOCK_INSTANCES: tl.constexpr,
) -> None:
    """On the level that the grid's second axis selects, assign the positives and mark the crowd regions."""
    instance = get_block_offsets(BLOCK_INSTANCES)[:, None]
    geometry_ptr = workspace.geometry_ptr + instance * GEOMETRY_COLUMN_COUNT
    area = tl.load(geometry_ptr + AREA, mask=instance < instance_count, other=-1.0)
    is_valid = area >= 0
    x0 = tl.load(geometry_ptr + X0, mask=is_valid, other=0.0)
    y0 = tl.load(geometry_ptr + Y0, mask=is_valid, other=0.0)
    x1 = tl.load(geometry_ptr + X1, mask=is_valid, other=0.0)
    y1 = tl.load(geometry_ptr + Y1, mask=is_valid, other=0.0)
    center_x = tl.load(geometry_ptr + CENTER_X, mask=is_valid, other=0.0)
    center_y = tl.load(geometry_ptr + CENTER_Y, mask=is_valid, other=0.0)
    image_start = tl.load(image_index_ptr + instance, mask=is_valid, other=0) * location_count
    grid, lower, upper = get_level(tl.program_id(1), height, width, LEVELS)
    # An integer point is strictly inside the box exactly if it is strictly inside this one.
    integer_box = (
        tl.floor(x0).to(tl.int32),
        tl.floor(y0).to(tl.int32),
        tl.ceil(x1).to(tl.int32),
        tl.ceil(y1).to(tl.int32),
    )

    if crowd_ptr is not None:
        is_crowd = tl.load(crowd_ptr + instance, mask=is_valid, other=0) != 0
        is_valid &= ~is_crowd
        _mark_ignored(location_labels_ptr + image_start, grid, (x0, y0, x1, y1), integer_box, is_crowd)

    stride, _row_count, _column_count, _start = grid
    max_offset = stride.to(tl.float64) * radius
    left, top = tl.maximum(center_x - max_offset, x0), tl.maximum(center_y - max_offset, y0)
    right, bottom = tl.minimum(center_x + max_offset, x1), tl.minimum(center_y + max_offset, y1)
    window, cell_count = compute_window(grid, (left, top, right, bottom))
    longer_side = tl.maximum(x1 - x0, y1 - y0)
    may_match_size = (lower <= longer_side + 1) & (upper >= longer_side * 0.5 - 1)
    cell_count = tl.where(is_valid & may_match_size, cell_count, 0)
    block_start, max_cell_count = tl.full((), 0, tl.int64), tl.max(cell_count)
    while block_start < max_cell_count:
        cell = block_start + tl.arange(0, BLOCK_CELLS)[None, :]
        location, x, y = get_window_locations(grid, window, cell)
        is_candidate = (cell < cell_count) & _is_strictly_inside(x, y, integer_box)
        # float64, because these comparisons must decide ties as the CPU backend does.
        x, y = x.to(tl.float64), y.to(tl.float64)
        max_side_distance = tl.maximum(tl.maximum(x - x0, x1 - x), tl.maximum(y - y0, y1 - y))
        is_candidate &= (lower <= max_side_distance) & (max_side_distance <= upper)
        is_candidate &= tl.maximum(tl.abs(x - center_x), tl.abs(y - center_y)) < max_offset
        _update_atomic_argmin(workspace, image_start + location, instance, area, is_candidate)
        block_start += BLOCK_CELLS


@triton.jit
def _is_strictly_inside(x: tl.tensor, y: tl.tensor, box: tl.tuple) -> tl.tensor:
    x0, y0, x1, y1 = box
    return (x0 < x) & (x < x1) & (y0 < y) & (y < y1)


@triton.jit
def _mark_ignored(
    location_labels_ptr: tl.tensor, grid: tl.tuple, box: tl.tuple, integer_box: tl.tuple, is_crowd: tl.tensor
) -> None:
    """Store IGNORED_LABEL inside each crowd's box. A later launch overwrites the labels of positives."""
    window, cell_count = compute_window(grid, box)
    cell_count = tl.where(is_crowd, cell_count, 0)
    block_start, max_cell_count = tl.full((), 0, tl.int64), tl.max(cell_count)
    while block_start < max_cell_count:
        cell = block_start + tl.arange(0, BLOCK_CELLS)[None, :]
        location, x, y = get_window_locations(grid, window, cell)
        mask = (cell < cell_count) & _is_strictly_inside(x, y, integer_box)
        tl.store(location_labels_ptr + location, IGNORED_LABEL, mask=mask)
        block_start += BLOCK_CELLS


@triton.jit
def _update_atomic_argmin(
    workspace: AssignmentWorkspace, location: tl.tensor, instance: tl.tensor, area: tl.tensor, mask: tl.tensor
) -> None:
    """Assign each `location` to the minimum (area, instance), a key too wide for one atomic minimum.

    A lane exchanges its instance with the owner. If the previous owner has a smaller key, the lane reinserts
    it in the same way. The minimum is never discarded, so the result is independent of the exchanges' order.
    """
    # Not `broadcast_to`: the interpreter's atomics misread a broadcast operand.
    pending, area = tl.where(mask, instance.to(tl.int32), UNASSIGNED), tl.where(mask, area, 0.0)
    chunk_count_ptr = workspace.chunk_counts_ptr + location // CHUNK_SIZE
    while tl.max(mask.to(tl.int32)) > 0:
        previous = tl.atomic_xchg(workspace.owners_ptr + location, pending, mask=mask, sem="relaxed")
        tl.atomic_add(workspace.positive_counts_ptr + pending, 1, mask=mask, sem="relaxed")
        tl.atomic_add(chunk_count_ptr, 1, mask=mask & (previous == UNASSIGNED), sem="relaxed")
        mask &= previous != UNASSIGNED
        tl.atomic_add(workspace.positive_counts_ptr + previous, -1, mask=mask, sem="relaxed")
        geometry_ptr = workspace.geometry_ptr + previous.to(tl.int64) * GEOMETRY_COLUMN_COUNT
        previous_area = tl.load(geometry_ptr + AREA, mask=mask, other=0.0)
        mask &= (previous_area < area) | ((previous_area == area) & (previous < pending))
        pending, area = previous, previous_area
