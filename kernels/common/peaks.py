"""Edge aggregation and top-k peak extraction for ExtremeNet's four extreme-point heatmaps.

A line is a row of a top or bottom map, or a column of a left or right map. One thread scans one line, which
adds in the same order as the other backends, so all backends find the same peaks.
"""

import torch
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
from cpseg_fast.kernels.common.primitives import clamp, get_block_offsets
from cpseg_fast.kernels.common.topk import KEY_BLOCK_SIZE, clear_unused_keys, push_keys

TOP, LEFT, BOTTOM, RIGHT, KIND_COUNT = map(tl.constexpr, range(5))
SCORE_BITS, LABEL, Y, X, PEAK_COLUMN_COUNT = map(tl.constexpr, range(5))  # columns of the peak table

UNROLL_COUNT = tl.constexpr(8)  # positions along a line whose loads are in flight together
SEGMENT_LENGTH = tl.constexpr(64)  # positions along the lines that one program searches
TILE_LINES = tl.constexpr(32)
# A peak's key is `score bits << INDEX_BITS | (MAX_INDEX - flat index)`.
INDEX_BITS = tl.constexpr(33)
MAX_INDEX = tl.constexpr((1 << INDEX_BITS.value) - 1)

_UNPACK_BLOCK_SIZE = 128


def find_peaks(heatmaps: Tensor, k: int, threshold: float, aggregation: float) -> Tensor:
    """Return the int32 peak table [B,4,k,4], sorted by descending score. Padding has label -1."""
    batch_size, _, class_count, height, width = heatmaps.shape
    batch_stride, kind_stride, class_stride, row_stride, _ = heatmaps.stride()
    kind_count, max_side = KIND_COUNT.value, max(height, width)
    block_size = select_block_size(64, interpreted=1024)
    # The layout is [kind, position, image, class, line], so adjacent threads store adjacent elements.
    sums = heatmaps.new_empty(kind_count * batch_size * class_count * height * width, dtype=torch.float32)
    launch_kernel(
        aggregate_edges_kernel,
        (ceil_div(batch_size * class_count * max_side, block_size), kind_count),
        heatmaps_ptr=heatmaps,
        sums_ptr=sums,
        batch_stride=batch_stride,
        kind_stride=kind_stride,
        class_stride=class_stride,
        row_stride=row_stride,
        batch_size=batch_size,
        class_count=class_count,
        height=height,
        width=width,
        aggregation=aggregation,
        BLOCK_SIZE=block_size,
        num_warps=2,
    )

    segment_count = ceil_div(max_side, SEGMENT_LENGTH.value)
    buffer_size = 2 * k + KEY_BLOCK_SIZE.value
    buffers = sums.new_empty(
        (batch_size, kind_count, class_count * segment_count, buffer_size), dtype=torch.int64
    )
    launch_kernel(
        find_peaks_kernel,
        (batch_size * kind_count * class_count, segment_count),
        sums_ptr=sums,
        buffers_ptr=buffers,
        batch_size=batch_size,
        class_count=class_count,
        height=height,
        width=width,
        k=k,
        threshold=threshold,
        **NO_SPILLS,
    )

    keys = buffers[..., : 2 * k].flatten(2).topk(k).values
    peaks = keys.new_empty((batch_size, kind_count, k, PEAK_COLUMN_COUNT.value), dtype=torch.int32)
    launch_kernel(
        unpack_peaks_kernel,
        ceil_div(keys.numel(), _UNPACK_BLOCK_SIZE),
        keys_ptr=keys,
        peaks_ptr=peaks,
        key_count=keys.numel(),
        height=height,
        width=width,
        BLOCK_SIZE=_UNPACK_BLOCK_SIZE,
    )
    return peaks


@triton.jit
def load_heatmap(cell_ptr: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load float32 values. NaN and negative values become 0, and an upper limit keeps sums finite."""
    return clamp(tl.load(cell_ptr, mask=mask, other=0.0).to(tl.float32), 0.0, 1e30)


@triton.jit
def get_image_peaks(peaks_ptr: tl.tensor, image: tl.tensor, k: tl.tensor) -> tl.tensor:
    return peaks_ptr + image * k * (KIND_COUNT * PEAK_COLUMN_COUNT)


@triton.jit
def load_peak(peaks_ptr: tl.tensor, kind: tl.tensor, rank: tl.tensor, k: tl.tensor) -> tuple:
    """Return the score, label, y and x of one image's peaks. The label is -1 where `rank >= k`."""
    peak_ptr, mask = peaks_ptr + PEAK_COLUMN_COUNT * (kind * k + rank), rank < k
    return (
        tl.load(peak_ptr + SCORE_BITS, mask=mask, other=0).to(tl.float32, bitcast=True),
        tl.load(peak_ptr + LABEL, mask=mask, other=-1),
        tl.load(peak_ptr + Y, mask=mask, other=0),
        tl.load(peak_ptr + X, mask=mask, other=0),
    )


@triton.jit
def _get_line_layout(kind: tl.tensor, height: tl.tensor, width: tl.tensor) -> tuple:
    """Return whether the lines of a `kind` map are rows, their number and their length."""
    is_horizontal = (kind == TOP) | (kind == BOTTOM)
    return is_horizontal, tl.where(is_horizontal, height, width), tl.where(is_horizontal, width, height)


@define_kernel()
def aggregate_edges_kernel(
    heatmaps_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    batch_stride: tl.int64,
    kind_stride: tl.int64,
    class_stride: tl.int64,
    row_stride: tl.int64,
    batch_size: tl.int64,
    class_count: tl.int32,
    height: tl.int32,
    width: tl.int32,
    aggregation: tl.float32,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    kind, line = tl.program_id(1).to(tl.int64), get_block_offsets(BLOCK_SIZE)
    is_horizontal, line_count, length = _get_line_layout(kind, height, width)
    total_lines, plane = batch_size.to(tl.int64) * class_count * line_count, line // line_count
    heatmaps_ptr += (
        kind * kind_stride + plane // class_count * batch_stride + plane % class_count * class_stride
    )
    heatmaps_ptr += line % line_count * tl.where(is_horizontal, row_stride, 1)
    position_stride = tl.where(is_horizontal, 1, row_stride).to(tl.int64)
    sums_ptr += kind * total_lines * length + line

    # The forward scan stores the sum before each cell. The reverse scan adds the cell and the sum after it.
    for is_reverse in tl.static_range(2):
        run_sum, previous = tl.zeros([BLOCK_SIZE], tl.float32), tl.zeros([BLOCK_SIZE], tl.float32)
        block_start = 0
        while block_start < length:
            prefetched: tl.tuple = ()
            for step in tl.static_range(UNROLL_COUNT):
                position = length - 1 - block_start - step if is_reverse else block_start + step
                mask = tl.where(length > block_start + step, line < total_lines, False)
                sum_ptr = sums_ptr + position * total_lines
                forward_sum = tl.load(sum_ptr, mask=mask, other=0.0) if is_reverse else run_sum
                value = load_heatmap(heatmaps_ptr + position * position_stride, mask)
                prefetched += ((value, forward_sum, sum_ptr, mask),)
            for step in tl.static_range(UNROLL_COUNT):
                value, forward_sum, sum_ptr, mask = prefetched[step]
                run_sum, previous = tl.where(previous <= value, previous + run_sum, 0.0), value
                result = value + aggregation * (forward_sum + run_sum) if is_reverse else run_sum
                tl.store(sum_ptr, result, mask=mask)
            block_start += UNROLL_COUNT
        tl.debug_barrier()


@define_kernel()
def find_peaks_kernel(
    sums_ptr: tl.tensor,
    buffers_ptr: tl.tensor,
    batch_size: tl.int64,
    class_count: tl.int32,
    height: tl.int32,
    width: tl.int32,
    k: tl.int32,
    threshold: tl.float32,
) -> None:
    """Keep the keys of the `k` highest 3x3 maxima in one segment of one aggregated map."""
    plane, segment = tl.program_id(0).to(tl.int64), tl.program_id(1)
    image, kind, label = (
        plane // class_count // KIND_COUNT,
        plane // class_count % KIND_COUNT,
        plane % class_count,
    )
    is_horizontal, line_count, length = _get_line_layout(kind, height, width)
    total_lines = batch_size.to(tl.int64) * class_count * line_count
    sums_ptr += kind * total_lines * length + (image * class_count + label) * line_count
    buffer_ptr = buffers_ptr + (plane * tl.num_programs(1) + segment) * (2 * k + KEY_BLOCK_SIZE)
    key_count, cutoff = 0, tl.full((), 0, tl.int64)

    cell, first_position = tl.arange(0, KEY_BLOCK_SIZE), segment * SEGMENT_LENGTH
    while first_position < tl.minimum(length, (segment + 1) * SEGMENT_LENGTH):
        first_line = 0
        while first_line < line_count:
            position, line = first_position + cell // TILE_LINES, first_line + cell % TILE_LINES
            cell_ptr = sums_ptr + position * total_lines + line
            in_bounds = (position < length) & (line < line_count)
            value = tl.load(cell_ptr, mask=in_bounds, other=0.0)
            score = tl.minimum(value, 1.0)
            y, x = tl.where(is_horizontal, line, position), tl.where(is_horizontal, position, line)
            index = (label * height + y) * width + x
            keys = score.to(tl.int32, bitcast=True).to(tl.int64) << INDEX_BITS | (MAX_INDEX - index)
            is_candidate = in_bounds & (score >= threshold) & (keys > cutoff)
            window_max = value
            for position_step in tl.static_range(-1, 2):
                for line_step in tl.static_range(-1, 2):
                    if position_step != 0 or line_step != 0:
                        mask = (
                            is_candidate
                            & (position + position_step >= 0)
                            & (position + position_step < length)
                        )
                        mask &= (line + line_step >= 0) & (line + line_step < line_count)
                        neighbor_ptr = cell_ptr + (position_step * total_lines + line_step)
                        window_max = tl.maximum(window_max, tl.load(neighbor_ptr, mask=mask, other=0.0))
            keys = tl.where(is_candidate & (value == window_max), keys, 0)
            key_count, cutoff = push_keys(buffer_ptr, key_count, cutoff, keys, k)
            first_line += TILE_LINES
        first_position += KEY_BLOCK_SIZE // TILE_LINES
    clear_unused_keys(buffer_ptr, key_count, k)


@define_kernel()
def unpack_peaks_kernel(
    keys_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    key_count: tl.int64,
    height: tl.int32,
    width: tl.int32,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    peak = get_block_offsets(BLOCK_SIZE)
    peak_ptr, mask = peaks_ptr + PEAK_COLUMN_COUNT * peak, peak < key_count
    key = tl.load(keys_ptr + peak, mask=mask, other=0)
    index = tl.where(key > 0, MAX_INDEX - (key & MAX_INDEX), 0)
    tl.store(peak_ptr + SCORE_BITS, key >> INDEX_BITS, mask=mask)
    tl.store(peak_ptr + LABEL, tl.where(key > 0, index // width // height, -1), mask=mask)
    tl.store(peak_ptr + Y, index // width % height, mask=mask)
    tl.store(peak_ptr + X, index % width, mask=mask)
