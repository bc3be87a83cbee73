"""`mask_iou`: bounding boxes exclude most pairs, and the others are intersected as runs."""

import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import NO_SPILLS, ceil_div, define_kernel, launch_kernel
from cpseg_fast.kernels.common.primitives import get_block_offsets
from cpseg_fast.kernels.raster.overlap import (
    MaskStatistics,
    compute_intersection,
    compute_iou,
    compute_mask_statistics,
    compute_max_intersection,
    select_pair_block_size,
)
from cpseg_fast.structures import RLE


def mask_iou(a: RLE, b: RLE, crowd: Tensor | None, ious: Tensor) -> None:
    statistics, block_size = compute_mask_statistics(a), select_pair_block_size()
    launch_kernel(
        mask_iou_kernel,
        ceil_div(ious.numel(), block_size),
        ious_ptr=ious,
        a=statistics,
        b=statistics if b is a else compute_mask_statistics(b),
        crowd_ptr=crowd,
        pair_count=ious.numel(),
        column_count=len(b),
        BLOCK_SIZE=block_size,
        **NO_SPILLS,
    )


@define_kernel()
def mask_iou_kernel(
    ious_ptr: tl.tensor,
    a: MaskStatistics,
    b: MaskStatistics,
    crowd_ptr: tl.tensor,
    pair_count: tl.int64,
    column_count: tl.int64,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    pair = get_block_offsets(BLOCK_SIZE)
    row, column, in_bounds = pair // column_count, pair % column_count, pair < pair_count
    max_intersection, area_a, area_b = compute_max_intersection(a, b, row, column, in_bounds)
    intersection = compute_intersection(a, b, row, column, max_intersection > 0)
    union = area_a + area_b - intersection
    if crowd_ptr is not None:
        union = tl.where(tl.load(crowd_ptr + column, mask=in_bounds, other=0) != 0, area_a, union)
    tl.store(ious_ptr + pair, compute_iou(intersection, union), mask=in_bounds)
