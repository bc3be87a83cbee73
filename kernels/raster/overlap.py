"""The intersection area of two run-length encoded masks.

With C(p) the number of mask b's pixels before position p, the intersection is the sum of C(end) - C(start)
over mask a's runs. Each C is a binary search and a prefix-sum lookup, so all bounds run in parallel.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import ceil_div, define_kernel, launch_kernel, select_block_size
from cpseg_fast.kernels.common.primitives import get_block_offsets, lower_bound
from cpseg_fast.structures import RLE

# Columns of the summary table: a mask's area and its bounding box, with exclusive right and bottom.
AREA, LEFT, RIGHT, TOP, BOTTOM, SUMMARY_COLUMN_COUNT = map(tl.constexpr, range(6))
BLOCK_BOUNDS = tl.constexpr(128)


class MaskStatistics(NamedTuple):
    bounds_ptr: Tensor  # as in RLE
    starts_ptr: Tensor
    prefix_sums_ptr: Tensor  # per bound: the sum of its mask's run ends minus run starts, up to this bound
    summaries_ptr: Tensor  # [N,SUMMARY_COLUMN_COUNT]


def compute_mask_statistics(masks: RLE) -> MaskStatistics:
    bounds, mask_count, block_masks = masks.bounds, len(masks), select_block_size(1, interpreted=256)
    statistics = MaskStatistics(
        bounds_ptr=bounds,
        starts_ptr=masks.starts,
        prefix_sums_ptr=bounds.new_empty(bounds.shape),
        summaries_ptr=bounds.new_empty((mask_count, SUMMARY_COLUMN_COUNT.value)),
    )
    launch_kernel(
        compute_mask_statistics_kernel,
        ceil_div(mask_count, block_masks),
        **statistics._asdict(),
        mask_count=mask_count,
        height=max(masks.size[0], 1),
        BLOCK_MASKS=block_masks,
        BLOCK_RUNS=256,
    )
    return statistics


def select_pair_block_size() -> int:
    """Return the number of mask pairs per program."""
    return select_block_size(4, interpreted=1024)


@define_kernel()
def compute_mask_statistics_kernel(
    bounds_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    prefix_sums_ptr: tl.tensor,
    summaries_ptr: tl.tensor,
    mask_count: tl.int64,
    height: tl.int32,
    BLOCK_MASKS: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
) -> None:
    instance = get_block_offsets(BLOCK_MASKS)
    in_bounds = instance < mask_count
    first_bound = tl.load(starts_ptr + instance, mask=in_bounds, other=0)
    end_bound = tl.load(starts_ptr + instance + 1, mask=in_bounds, other=0)
    area = tl.full((BLOCK_MASKS,), 0, tl.int64)
    bottom = tl.full((BLOCK_MASKS, BLOCK_RUNS), 0, tl.int64)
    top = bottom + height
    block_start, max_bound_count = tl.full((), 0, tl.int64), tl.max(end_bound - first_bound)
    while block_start < max_bound_count:
        bound = first_bound[:, None] + block_start + 2 * tl.arange(0, BLOCK_RUNS)[None, :]
        is_run = bound + 1 < end_bound[:, None]
        run_start = tl.load(bounds_ptr + bound, mask=is_run, other=0)
        run_end = tl.load(bounds_ptr + bound + 1, mask=is_run, other=0)
        cumulative_area = area[:, None] + tl.cumsum(run_end - run_start, 1)
        tl.store(prefix_sums_ptr + bound, cumulative_area - run_end, mask=is_run)
        tl.store(prefix_sums_ptr + bound + 1, cumulative_area, mask=is_run)
        area += tl.sum(run_end - run_start, 1)
        # A run that continues into the next column touches both the first and the last row.
        start_row = run_start % height
        end_row = start_row + run_end - run_start
        top = tl.where(is_run, tl.minimum(top, tl.where(end_row > height, 0, start_row)), top)
        bottom = tl.maximum(bottom, tl.minimum(end_row, height))
        block_start += 2 * BLOCK_RUNS
    has_runs = first_bound < end_bound
    left = tl.load(bounds_ptr + first_bound, mask=has_runs, other=0) // height
    right = (tl.load(bounds_ptr + end_bound - 1, mask=has_runs, other=0) + height - 1) // height
    summary_ptr = summaries_ptr + SUMMARY_COLUMN_COUNT * instance
    tl.store(summary_ptr + AREA, area, mask=in_bounds)
    tl.store(summary_ptr + LEFT, left, mask=in_bounds)
    tl.store(summary_ptr + RIGHT, right, mask=in_bounds)
    tl.store(summary_ptr + TOP, tl.min(top, 1), mask=in_bounds)
    tl.store(summary_ptr + BOTTOM, tl.max(bottom, 1), mask=in_bounds)


@triton.jit
def _load_pair(a_ptr: tl.tensor, b_ptr: tl.tensor, in_bounds: tl.tensor, COLUMN: tl.constexpr) -> tl.tuple:
    return tl.load(a_ptr + COLUMN, mask=in_bounds, other=0), tl.load(b_ptr + COLUMN, mask=in_bounds, other=0)


@triton.jit
def compute_max_intersection(
    a: MaskStatistics, b: MaskStatistics, index_a: tl.tensor, index_b: tl.tensor, in_bounds: tl.tensor
) -> tl.tuple:
    """Return an upper bound on each pair's intersection, from its boxes and areas, and the two areas."""
    a_ptr = a.summaries_ptr + SUMMARY_COLUMN_COUNT * index_a
    b_ptr = b.summaries_ptr + SUMMARY_COLUMN_COUNT * index_b
    area_a, area_b = _load_pair(a_ptr, b_ptr, in_bounds, AREA)
    left_a, left_b = _load_pair(a_ptr, b_ptr, in_bounds, LEFT)
    right_a, right_b = _load_pair(a_ptr, b_ptr, in_bounds, RIGHT)
    top_a, top_b = _load_pair(a_ptr, b_ptr, in_bounds, TOP)
    bottom_a, bottom_b = _load_pair(a_ptr, b_ptr, in_bounds, BOTTOM)
    width = tl.maximum(tl.minimum(right_a, right_b) - tl.maximum(left_a, left_b), 0)
    height = tl.maximum(tl.minimum(bottom_a, bottom_b) - tl.maximum(top_a, top_b), 0)
    return tl.minimum(width * height, tl.minimum(area_a, area_b)), area_a, area_b


@triton.jit
def compute_intersection(
    a: MaskStatistics, b: MaskStatistics, index_a: tl.tensor, index_b: tl.tensor, is_active: tl.tensor
) -> tl.tensor:
    """Return the intersection area of each pair for which `is_active` is set, and 0 for the others."""
    first_a = tl.load(a.starts_ptr + index_a, mask=is_active, other=0)[:, None]
    end_a = tl.load(a.starts_ptr + index_a + 1, mask=is_active, other=0)[:, None]
    first_b = tl.load(b.starts_ptr + index_b, mask=is_active, other=0)[:, None]
    end_b = tl.load(b.starts_ptr + index_b + 1, mask=is_active, other=0)[:, None]
    intersection = tl.full((index_a.shape[0], BLOCK_BOUNDS), 0, tl.int64)
    block_start, max_bound_count = tl.full((), 0, tl.int64), tl.max(end_a - first_a)
    while block_start < max_bound_count:
        bound = block_start + tl.arange(0, BLOCK_BOUNDS)[None, :]
        in_bounds = first_a + bound < end_a
        position = tl.load(a.bounds_ptr + first_a + bound, mask=in_bounds, other=0)
        low, high = tl.broadcast_to(first_b, in_bounds.shape), tl.where(in_bounds, end_b, first_b)
        next_bound = lower_bound(b.bounds_ptr, low, high, position)
        pixels_before = tl.load(b.prefix_sums_ptr + next_bound - 1, mask=next_bound > first_b, other=0)
        pixels_before += tl.where((next_bound - first_b) & 1 == 1, position, 0)  # inside a run of b
        intersection += tl.where(bound & 1 == 1, pixels_before, -pixels_before)
        block_start += BLOCK_BOUNDS
    return tl.sum(intersection, 1)


@triton.jit
def compute_iou(intersection: tl.tensor, union: tl.tensor) -> tl.tensor:
    """Return the float64 ratio, as pycocotools computes it, or 0 for an empty union."""
    return intersection.to(tl.float64) / tl.maximum(union, 1).to(tl.float64)
