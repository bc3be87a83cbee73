"""`ensure_positive`: gives each instance without a positive the nearest free location of the finest level."""

import triton
import triton.language as tl

from cpseg_fast.kernels.common.launch import define_kernel
from cpseg_fast.kernels.common.primitives import clamp
from cpseg_fast.kernels.geometry.assignment import BLOCK_CELLS
from cpseg_fast.kernels.geometry.positive_set import (
    CENTER_X,
    CENTER_Y,
    CHUNK_SIZE,
    GEOMETRY_COLUMN_COUNT,
    SCAN_SIZE,
    UNASSIGNED,
    AssignmentWorkspace,
)
from cpseg_fast.kernels.geometry.pyramid import compute_window, get_level, get_window_locations

INVALID_INDEX = tl.constexpr(1 << 62)


@define_kernel()
def assign_unmatched_kernel(
    image_index_ptr: tl.tensor,
    workspace: AssignmentWorkspace,
    instance_count: tl.int64,
    location_count: tl.int64,
    height: tl.int32,
    width: tl.int32,
    LEVELS: tl.constexpr,
) -> None:
    """One program per image, which processes the image's unmatched instances in order of index."""
    image = tl.program_id(0).to(tl.int64)
    owners_ptr = workspace.owners_ptr + image * location_count
    grid, _lower, _upper = get_level(0, height, width, LEVELS)
    scan_start = tl.full((), 0, tl.int64)
    while scan_start < instance_count:
        scanned = scan_start + tl.arange(0, SCAN_SIZE)
        mask = scanned < instance_count
        is_unmatched = tl.load(workspace.positive_counts_ptr + scanned, mask=mask, other=-1) == 0
        is_unmatched &= tl.load(image_index_ptr + scanned, mask=mask, other=-1) == image
        instance = tl.min(tl.where(is_unmatched, scanned, INVALID_INDEX))
        while instance < instance_count:
            geometry_ptr = workspace.geometry_ptr + instance * GEOMETRY_COLUMN_COUNT
            x, y = tl.load(geometry_ptr + CENTER_X), tl.load(geometry_ptr + CENTER_Y)
            location = _find_nearest_available(owners_ptr, grid, x, y)
            if location != INVALID_INDEX:
                tl.store(owners_ptr + location, instance)
                chunk = (image * location_count + location) // CHUNK_SIZE
                tl.atomic_add(workspace.chunk_counts_ptr + chunk, 1, sem="relaxed")
            tl.debug_barrier()  # every thread's next search must see the store
            instance = tl.min(tl.where(is_unmatched & (scanned > instance), scanned, INVALID_INDEX))
        scan_start += SCAN_SIZE


@triton.jit
def _find_nearest_available(owners_ptr: tl.tensor, grid: tl.tuple, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Return the unassigned location nearest to (x, y), or INVALID_INDEX.

    The search window doubles until its best location is nearer than any location outside it can be.
    """
    stride, row_count, column_count, _start = grid
    min_coordinate = (stride // 2).to(tl.float64)
    max_x, max_y = min_coordinate + (column_count - 1) * stride, min_coordinate + (row_count - 1) * stride
    center_x, center_y = clamp(x, min_coordinate, max_x), clamp(y, min_coordinate, max_y)
    squared_offset = (center_x - x) * (center_x - x) + (center_y - y) * (center_y - y)
    radius, nearest = 2 * stride.to(tl.float64), tl.full((), INVALID_INDEX, tl.int64)
    is_searching = radius > 0
    while is_searching:
        radius *= 2
        box = center_x - radius, center_y - radius, center_x + radius, center_y + radius
        window, cell_count = compute_window(grid, box)
        lane_nearest = tl.full((BLOCK_CELLS,), INVALID_INDEX, tl.int64)
        lane_minimum = tl.full((BLOCK_CELLS,), float("inf"), tl.float64)
        block_start = tl.full((), 0, tl.int64)
        while block_start < cell_count:
            cell = block_start + tl.arange(0, BLOCK_CELLS)
            location, cell_x, cell_y = get_window_locations(grid, window, cell)
            dx, dy = cell_x.to(tl.float64) - x, cell_y.to(tl.float64) - y
            squared_distance = dx * dx + dy * dy
            is_available = tl.load(owners_ptr + location, mask=cell < cell_count, other=0) == UNASSIGNED
            is_nearer = is_available & (squared_distance < lane_minimum)
            lane_nearest = tl.where(is_nearer, location, lane_nearest)
            lane_minimum = tl.where(is_nearer, squared_distance, lane_minimum)
            block_start += BLOCK_CELLS
        minimum = tl.min(lane_minimum)
        nearest = tl.min(tl.where(lane_minimum == minimum, lane_nearest, INVALID_INDEX))
        is_searching = (minimum >= squared_offset + radius * radius) & (radius <= tl.maximum(max_x, max_y))
    return nearest
