"""Exact greedy box NMS for a batch of images, in one launch and without a matrix of all pairs.

A program owns `BLOCK_SIZE` consecutive candidates of one image. It compares them with the kept boxes as the
preceding programs publish those, resolves the overlaps within its block, and appends the remaining ones.
The comparisons run in parallel; only the resolution of each block is serial.
"""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import (
    NO_SPILLS,
    ceil_div,
    define_kernel,
    launch_kernel,
    select_block_size,
)

BLOCK_SIZE = tl.constexpr(64)  # one bit of an int64 for each candidate


def box_nms(boxes: Tensor, order: Tensor, labels: Tensor | None, threshold: float) -> Tensor:
    """Return the entries of `order` [N] that NMS keeps. Synchronizes once, to read their count."""
    kept_counts = order.new_zeros(1)
    kept = suppress_sorted_boxes(
        boxes[order][None],
        None if labels is None else labels[order][None],
        counts=order.new_full((1,), len(order)),
        kept_counts=kept_counts,
        threshold=threshold,
    )
    return order[kept[0, : int(kept_counts)]]


def suppress_sorted_boxes(
    boxes: Tensor, labels: Tensor | None, *, counts: Tensor, kept_counts: Tensor, threshold: float
) -> Tensor:
    """Run NMS on the first `counts[b]` of the float32 `boxes` [B,K,4], which are in descending score order.

    Writes the number of kept boxes to `kept_counts` [B], which must be zeroed, and returns their ranks [B,K].
    """
    batch_size, capacity = boxes.shape[:2]
    kept = counts.new_empty((batch_size, capacity))
    ticket, progress = counts.new_zeros(1 + batch_size).split([1, batch_size])
    launch_kernel(
        box_nms_kernel,
        batch_size * ceil_div(capacity, BLOCK_SIZE.value),
        boxes_ptr=boxes,
        labels_ptr=labels,
        counts_ptr=counts,
        kept_ptr=kept,
        kept_counts_ptr=kept_counts,
        ticket_ptr=ticket,
        progress_ptr=progress,
        batch_size=batch_size,
        capacity=capacity,
        threshold=_round_down_to_float32(threshold),
        KEPT_BLOCK_SIZE=select_block_size(64, interpreted=1024),
        num_warps=8,
        **NO_SPILLS,
    )
    return kept


def _round_down_to_float32(value: float) -> float:
    """A float32 exceeds the result exactly if it exceeds `value`, which the CPU kernel tests in float64."""
    rounded = np.float32(value)
    return float(np.nextafter(rounded, np.float32(-1)) if float(rounded) > value else rounded)


@triton.jit
def _load_boxes(boxes_ptr: tl.tensor, rank: tl.tensor, mask: tl.tensor) -> tuple:
    """Return x0, y0, x1 and y1. Masked boxes are empty, so they overlap nothing."""
    box_ptr = boxes_ptr + 4 * rank
    return (
        tl.load(box_ptr, mask=mask, other=0.0),
        tl.load(box_ptr + 1, mask=mask, other=0.0),
        tl.load(box_ptr + 2, mask=mask, other=0.0),
        tl.load(box_ptr + 3, mask=mask, other=0.0),
    )


@triton.jit
def _find_overlaps(
    boxes_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    rank_a: tl.tensor,
    mask_a: tl.tensor,
    rank_b: tl.tensor,
    mask_b: tl.tensor,
    threshold: tl.tensor,
) -> tl.tensor:
    """Return [A,B]: whether two boxes share a label and have an IoU above `threshold`. NaN gives false."""
    ax0, ay0, ax1, ay1 = _load_boxes(boxes_ptr, rank_a[:, None], mask_a[:, None])
    bx0, by0, bx1, by1 = _load_boxes(boxes_ptr, rank_b[None, :], mask_b[None, :])
    width = tl.maximum(tl.minimum(ax1, bx1) - tl.maximum(ax0, bx0), 0.0)
    height = tl.maximum(tl.minimum(ay1, by1) - tl.maximum(ay0, by0), 0.0)
    intersection = width * height
    union = (ax1 - ax0) * (ay1 - ay0) + (bx1 - bx0) * (by1 - by0) - intersection
    # Most pairs are disjoint, and a zero dividend would send them through the division's slow path.
    intersects = intersection > 0
    iou = tl.div_rn(tl.where(intersects, intersection, 1.0), tl.where(intersects, union, 1.0))
    overlaps = intersects & (iou > threshold)
    if labels_ptr is not None:
        label_a = tl.load(labels_ptr + rank_a[:, None], mask=mask_a[:, None], other=0)
        overlaps &= label_a == tl.load(labels_ptr + rank_b[None, :], mask=mask_b[None, :], other=0)
    return overlaps


@triton.jit
def _resolve_block(is_candidate: tl.tensor, suppressors: tl.tensor, lane_bit: tl.tensor) -> tl.tensor:
    """Return the greedy selection within a block. Each iteration fixes at least one more lane.

    `suppressors` has one bit for each earlier lane that overlaps the lane's own box.
    """
    kept_bits = tl.sum(tl.where(is_candidate, lane_bit, 0))
    previous_bits = tl.zeros((), tl.int64)
    while kept_bits != previous_bits:
        previous_bits = kept_bits
        kept_bits = tl.sum(tl.where(is_candidate & ((suppressors & kept_bits) == 0), lane_bit, 0))
    return (kept_bits & lane_bit) != 0


@define_kernel()
def box_nms_kernel(
    boxes_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    kept_counts_ptr: tl.tensor,
    ticket_ptr: tl.tensor,
    progress_ptr: tl.tensor,
    batch_size: tl.int64,
    capacity: tl.int64,
    threshold: tl.float32,
    KEPT_BLOCK_SIZE: tl.constexpr,
) -> None:
    """`progress_ptr[image]` holds the number of finished blocks above bit 32, and of kept boxes below it."""
    # Blocks are numbered in start order, so a program waits only for programs that are already running.
    ticket = tl.atomic_add(ticket_ptr, 1, sem="relaxed")
    image, block = ticket % batch_size, ticket // batch_size
    count = tl.minimum(tl.load(counts_ptr + image), capacity)
    if block * BLOCK_SIZE < count:
        image_boxes_ptr = boxes_ptr + image * capacity * 4
        image_kept_ptr = kept_ptr + image * capacity
        image_labels_ptr = None if labels_ptr is None else labels_ptr + image * capacity
        lane = tl.arange(0, BLOCK_SIZE)
        lane_bit = tl.full((BLOCK_SIZE,), 1, tl.int64) << lane.to(tl.int64)
        rank = block * BLOCK_SIZE + lane
        mask = rank < count
        overlaps = _find_overlaps(image_boxes_ptr, image_labels_ptr, rank, mask, rank, mask, threshold)
        suppressors = tl.sum(tl.where(overlaps & (lane[None, :] < lane[:, None]), lane_bit[None, :], 0), 1)

        is_candidate = mask
        finished_blocks, compared_count = tl.zeros((), tl.int64), tl.zeros((), tl.int64)
        while finished_blocks < block:
            progress = tl.atomic_add(progress_ptr + image, 0, sem="acquire")
            finished_blocks = progress >> 32
            published_count = progress - (finished_blocks << 32)
            while compared_count < published_count:
                slot = compared_count + tl.arange(0, KEPT_BLOCK_SIZE)
                slot_mask = slot < published_count
                kept_rank = tl.load(image_kept_ptr + slot, mask=slot_mask, other=0, volatile=True)
                kept_overlaps = _find_overlaps(
                    image_boxes_ptr, image_labels_ptr, rank, mask, kept_rank, slot_mask, threshold
                )
                is_candidate &= tl.max(kept_overlaps.to(tl.int32), 1) == 0
                compared_count = tl.minimum(compared_count + KEPT_BLOCK_SIZE, published_count)

        is_kept = _resolve_block(is_candidate, suppressors, lane_bit)
        tl.store(image_kept_ptr + compared_count + tl.cumsum(is_kept.to(tl.int32), 0) - 1, rank, mask=is_kept)
        kept_count = compared_count + tl.sum(is_kept.to(tl.int32))
        if (block + 1) * BLOCK_SIZE >= count:
            tl.store(kept_counts_ptr + image, kept_count)
        tl.debug_barrier()  # every thread's stores precede the release
        tl.atomic_xchg(progress_ptr + image, ((block + 1) << 32) + kept_count, sem="release")
