"""Selects each image's best groups of four peaks by radix selection, with one program per top peak.

For each compatible bottom peak, a program filters the left and right peaks and visits their pairs in tiles.
Peaks are sorted by score, so a tile's first pair bounds its keys, and tiles below the bound are skipped.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import NO_SPILLS, define_kernel, launch_kernel
from cpseg_fast.kernels.common.peaks import BOTTOM, LEFT, RIGHT, TOP, get_image_peaks, load_heatmap, load_peak
from cpseg_fast.kernels.common.radix_select import (
    COUNTING,
    EMITTING,
    FINISHED,
    ROW_SIZE,
    begin_pass,
    compute_digit,
    exchange_min_digit,
    plan_passes,
    record_keys,
    search_histogram,
)

TILE_SIZE = tl.constexpr(32)  # left peaks and right peaks per tile
BLOCK_SIZE = tl.constexpr(128)
PRUNING_INTERVAL = tl.constexpr(256)  # keys that a program counts between two searches of the histogram


def select_groups(
    centers: Tensor, peaks: Tensor, max_detections: int, center_threshold: float, center_weight: float
) -> tuple[Tensor, Tensor]:
    """Return the int32 score bits and the tie-breakers of an unordered superset of each image's best groups.

    Unused elements have score bits of -1 and an arbitrary tie-breaker.
    """
    batch_size, _, k, _ = peaks.shape
    batch_stride, class_stride, row_stride, _ = centers.stride()
    capacity, shifts = plan_passes(max_detections, k**4)
    workspace = peaks.new_zeros((batch_size, len(shifts), ROW_SIZE.value), dtype=torch.int64)
    candidates = peaks.new_empty((batch_size * k, 2, k), dtype=torch.int16)
    score_bits = peaks.new_full((batch_size, capacity), -1)
    ties = workspace.new_empty((batch_size, capacity))
    for pass_index, shift in enumerate(shifts):
        launch_kernel(
            select_extreme_groups_kernel,
            batch_size * k,
            centers_ptr=centers,
            peaks_ptr=peaks,
            workspace_ptr=workspace,
            candidates_ptr=candidates,
            score_bits_ptr=score_bits,
            ties_ptr=ties,
            batch_stride=batch_stride,
            class_stride=class_stride,
            row_stride=row_stride,
            width=centers.shape[3],
            k=k,
            max_detections=max_detections,
            capacity=capacity,
            pass_index=pass_index,
            pass_count=len(shifts),
            shift=shift,
            previous_shift=shifts[pass_index - 1],
            center_threshold=center_threshold,
            center_weight=center_weight,
            **NO_SPILLS,
        )
    return score_bits, ties


@triton.jit
def _encode_ranks(
    top: tl.tensor, left: tl.tensor, bottom: tl.tensor, right: tl.tensor, k: tl.tensor
) -> tl.tensor:
    """Return a group's tie-breaker: the base-`k` number whose digits are `k - 1 - rank`."""
    high, low = k * k - 1 - (top * k + left), k * k - 1 - (bottom * k + right)
    return high.to(tl.int64) * (k * k) + low


@triton.jit
def decode_ranks(tie: tl.tensor, k: tl.tensor) -> tuple:
    """Return the ranks of the top, left, bottom and right peaks that the tie-breaker `tie` encodes."""
    high = tie // (k * k)
    low = k * k - 1 - (tie - high * (k * k)).to(tl.int32)
    high = k * k - 1 - high.to(tl.int32)
    return high // k, high % k, low // k, low % k


@triton.jit
def _compute_score_bits(peak_sum: tl.tensor, center: tl.tensor, center_weight: tl.tensor) -> tl.tensor:
    return tl.div_rn(peak_sum + center_weight * center, 4 + center_weight).to(tl.int32, bitcast=True)


@triton.jit
def _compute_row_max(row_ptr: tl.tensor, width: tl.tensor) -> tl.tensor:
    row_max, block_start = tl.zeros([BLOCK_SIZE], tl.float32), 0
    while block_start < width:
        x = block_start + tl.arange(0, BLOCK_SIZE)
        row_max = tl.maximum(row_max, load_heatmap(row_ptr + x, x < width))
        block_start += BLOCK_SIZE
    return tl.max(row_max)


@triton.jit
def _filter_peaks(
    ranks_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    k: tl.tensor,
    label: tl.tensor,
    min_y: tl.tensor,
    max_y: tl.tensor,
    limit_x: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tensor:
    """Store the ranks of the left or right peaks that fit a top and a bottom, and return their count."""
    count, block_start = 0, 0
    while block_start < k:
        rank = block_start + tl.arange(0, BLOCK_SIZE)
        _, peak_label, y, x = load_peak(peaks_ptr, KIND, rank, k)
        is_extreme = x <= limit_x if KIND == LEFT else x >= limit_x
        is_compatible = ((peak_label == label) & (min_y <= y) & (y <= max_y) & is_extreme).to(tl.int32)
        tl.store(ranks_ptr + count + tl.cumsum(is_compatible, 0) - 1, rank, mask=is_compatible != 0)
        count += tl.sum(is_compatible)
        block_start += BLOCK_SIZE
    return count


@triton.jit
def _load_candidates(
    ranks_ptr: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    peaks_ptr: tl.tensor,
    k: tl.tensor,
    KIND: tl.constexpr,
) -> tuple:
    """Return the rank, score and x of the filtered peaks at `index`, which is clamped to `count - 1`."""
    rank = tl.load(ranks_ptr + tl.minimum(index, count - 1)).to(tl.int32)
    score, _, _, x = load_peak(peaks_ptr, KIND, rank, k)
    return rank, score, x


@define_kernel()
def select_extreme_groups_kernel(
    centers_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    score_bits_ptr: tl.tensor,
    ties_ptr: tl.tensor,
    batch_stride: tl.int64,
    class_stride: tl.int64,
    row_stride: tl.int64,
    width: tl.int32,
    k: tl.int32,
    max_detections: tl.int32,
    capacity: tl.int32,
    pass_index: tl.int32,
    pass_count: tl.int32,
    shift: tl.int32,
    previous_shift: tl.int32,
    center_threshold: tl.float32,
    center_weight: tl.float32,
) -> None:
    image, top = (tl.program_id(0) // k).to(tl.int64), tl.program_id(0) % k
    peaks_ptr = get_image_peaks(peaks_ptr, image, k)
    workspace_ptr += (image * pass_count + pass_index) * ROW_SIZE
    lefts_ptr = candidates_ptr + tl.program_id(0).to(tl.int64) * 2 * k
    rights_ptr = lefts_ptr + k
    weight = tl.full((), center_weight, tl.float32)
    top_score, label, top_y, top_x = load_peak(peaks_ptr, TOP, top, k)
    if label < 0:
        return
    mode, min_score, min_tie = begin_pass(
        workspace_ptr, pass_index, pass_count, previous_shift, max_detections, capacity
    )
    if mode == FINISHED:
        return
    best_left, best_right = load_peak(peaks_ptr, LEFT, 0, k)[0], load_peak(peaks_ptr, RIGHT, 0, k)[0]
    min_digit, recent_count, bottom = tl.full((), 0, tl.int32), 0, tl.full((), 0, tl.int32)
    while bottom < k:
        bottom_score, bottom_label, bottom_y, bottom_x = load_peak(peaks_ptr, BOTTOM, bottom, k)
        if (bottom_label == label) & (top_y <= bottom_y):
            row_ptr = centers_ptr + image * batch_stride + label.to(tl.int64) * class_stride
            row_ptr += ((top_y + bottom_y) // 2).to(tl.int64) * row_stride
            max_center = _compute_row_max(row_ptr, width)
            min_digit = exchange_min_digit(workspace_ptr, min_digit)
            max_score = _compute_score_bits(
                top_score + best_left + bottom_score + best_right, max_center, weight
            )
            max_digit = compute_digit(
                max_score, _encode_ranks(top, 0, bottom, 0, k), min_score, min_tie, shift
            )
            left_count, right_count = 0, 0
            if tl.where(max_center >= center_threshold, max_digit, -1) >= min_digit:
                tl.debug_barrier()  # the previous bottom's candidates are no longer read
                min_x, max_x = tl.minimum(top_x, bottom_x), tl.maximum(top_x, bottom_x)
                left_count = _filter_peaks(lefts_ptr, peaks_ptr, k, label, top_y, bottom_y, min_x, LEFT)
                right_count = _filter_peaks(rights_ptr, peaks_ptr, k, label, top_y, bottom_y, max_x, RIGHT)
                tl.debug_barrier()

            left_start, right_start = tl.where(right_count > 0, 0, k), 0
            while left_start < left_count:
                first_left, max_left, _ = _load_candidates(
                    lefts_ptr, left_start, left_count, peaks_ptr, k, LEFT
                )
                first_right, max_right, _ = _load_candidates(
                    rights_ptr, right_start, right_count, peaks_ptr, k, RIGHT
                )
                max_score = _compute_score_bits(
                    top_score + max_left + bottom_score + max_right, max_center, weight
                )
                max_tie = _encode_ranks(top, first_left, bottom, first_right, k)
                if compute_digit(max_score, max_tie, min_score, min_tie, shift) >= min_digit:
                    row = left_start + tl.arange(0, TILE_SIZE)[:, None]
                    column = right_start + tl.arange(0, TILE_SIZE)[None, :]
                    left, left_score, left_x = _load_candidates(
                        lefts_ptr, row, left_count, peaks_ptr, k, LEFT
                    )
                    right, right_score, right_x = _load_candidates(
                        rights_ptr, column, right_count, peaks_ptr, k, RIGHT
                    )
                    mask = (row < left_count) & (column < right_count)
                    center = load_heatmap(row_ptr + (left_x + right_x) // 2, mask)
                    score = _compute_score_bits(
                        top_score + left_score + bottom_score + right_score, center, weight
                    )
                    tie = _encode_ranks(top, left, bottom, right, k)
                    digit = compute_digit(score, tie, min_score, min_tie, shift)
                    mask &= (center >= center_threshold) & (digit >= min_digit)
                    index = image * capacity + record_keys(workspace_ptr, mode, digit, mask)
                    if mode == EMITTING:
                        tl.store(score_bits_ptr + index, score, mask=mask)
                        tl.store(ties_ptr + index, tie, mask=mask)
                    if mode == COUNTING:
                        recent_count += tl.sum(mask.to(tl.int32))
                    if recent_count >= PRUNING_INTERVAL:
                        min_digit = tl.maximum(
                            min_digit, search_histogram(workspace_ptr, max_detections, capacity)[1]
                        )
                        recent_count = 0
                    right_start += TILE_SIZE
                else:  # the rest of this row of tiles is lower, and after a first tile so are all later rows
                    left_start = tl.where(right_start == 0, k, left_start)
                    right_start = right_count
                if right_start >= right_count:
                    left_start, right_start = left_start + TILE_SIZE, 0
        bottom += 1
