"""`mask_nms`: the device computes a suppression matrix, and the host runs the greedy selection on it."""

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import ceil_div, define_kernel, launch_kernel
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

# Bounds the size of the suppression matrix. Up to 4,096 masks need one launch.
MAX_PAIRS_PER_LAUNCH = 1 << 24


def mask_nms(masks: RLE, order: Tensor, labels: Tensor | None, threshold: float) -> Tensor:
    """Return the kept elements of `order`. Each round compares the best remaining masks with all others."""
    statistics, block_size, kept = compute_mask_statistics(masks), select_pair_block_size(), []
    while column_count := len(order):
        row_count = min(column_count, max(MAX_PAIRS_PER_LAUNCH // column_count, 1))
        suppression = order.new_empty((row_count, column_count), dtype=torch.bool)
        launch_kernel(
            suppression_matrix_kernel,
            ceil_div(row_count * column_count, block_size),
            suppression_ptr=suppression,
            masks=statistics,
            order_ptr=order,
            labels_ptr=labels,
            threshold=threshold,
            pair_count=row_count * column_count,
            column_count=column_count,
            BLOCK_SIZE=block_size,
        )
        is_suppressed = np.zeros(column_count, dtype=bool)
        for rank, row in enumerate(suppression.cpu().numpy()):
            if not is_suppressed[rank]:
                is_suppressed |= row
        order = order[torch.from_numpy(np.flatnonzero(~is_suppressed))]
        kept_count = row_count - int(is_suppressed[:row_count].sum())
        kept.append(order[:kept_count])
        order = order[kept_count:]
    return kept[0] if len(kept) == 1 else torch.cat(kept)


@define_kernel()
def suppression_matrix_kernel(
    suppression_ptr: tl.tensor,
    masks: MaskStatistics,
    order_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    threshold: tl.float64,
    pair_count: tl.int64,
    column_count: tl.int64,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Store whether each row's mask precedes the column's and overlaps it by more than `threshold`."""
    pair, iou_threshold = get_block_offsets(BLOCK_SIZE), tl.full((), threshold, tl.float64)
    row, column = pair // column_count, pair % column_count
    is_active = (pair < pair_count) & (row < column)
    index_a = tl.load(order_ptr + row, mask=is_active, other=0)
    index_b = tl.load(order_ptr + column, mask=is_active, other=0)
    if labels_ptr is not None:
        is_active &= tl.load(labels_ptr + index_a) == tl.load(labels_ptr + index_b)
    max_intersection, area_a, area_b = compute_max_intersection(masks, masks, index_a, index_b, is_active)
    may_suppress = compute_iou(max_intersection, area_a + area_b - max_intersection) > iou_threshold
    intersection = compute_intersection(masks, masks, index_a, index_b, may_suppress)
    iou = compute_iou(intersection, area_a + area_b - intersection)
    tl.store(suppression_ptr + pair, iou > iou_threshold, mask=pair < pair_count)
