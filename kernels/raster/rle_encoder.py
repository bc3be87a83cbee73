"""The count-scan-write pipeline of every op that returns an RLE.

A mask's box is divided into strips of columns, and each of the mask's `slot_count` programs takes a range of
consecutive strips. A lane follows one column, a band at a time. One kernel runs twice: it counts the bounds,
and after a prefix sum it writes them. No pixel is stored.

A source of pixels is a kernel that calls `encode_runs` with two device functions:

- `FIND_ROWS(source, box, left, COLUMNS)` returns the range of rows that can be set in the strip at `left`.
- `COMPUTE_WORDS(source, left, top, row_count, ROWS)` returns, for each column `left + i`, a word whose low
  `min(row_count[i], ROWS)` bits are the pixels from row `top[i]`, and the next row that needs evaluating.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast._dispatch.run_buffer import collect_runs
from cpseg_fast.kernels.common.launch import launch_kernel, select_block_size
from cpseg_fast.kernels.common.primitives import count_bits, make_suffix_mask
from cpseg_fast.kernels.raster.edge_crossings import BAND_ROWS
from cpseg_fast.kernels.raster.outline import PixelBox


class EncoderState(NamedTuple):
    """The kernel parameters that `launch_encoder` supplies."""

    counts_ptr: tl.tensor  # [programs] int64: bound counts, and in the write pass their inclusive prefix sums
    strips_ptr: tl.tensor  # [programs, COLUMNS + 2] int32: the first strip's column counts and row range
    output_ptr: tl.tensor  # int64: `starts`, then `bounds`
    output_length: tl.tensor
    is_writing: tl.tensor
    slot_count: tl.tensor
    height: tl.tensor


def launch_encoder(
    kernel: Any,
    like: Tensor,
    mask_count: int,
    size: tuple[int, int],
    *,
    columns: int,
    max_programs: int = 8192,
    **arguments: Any,
) -> tuple[Tensor, ...]:
    """Encode `mask_count` masks in strips of `columns`, and return the result of `collect_runs`.

    A program takes several strips where one for each would exceed `max_programs`.
    """
    height, width = size
    max_programs = select_block_size(max_programs, interpreted=1)
    slot_count = max(1, min(width // columns + 1, max_programs // max(mask_count, 1)))
    program_count = mask_count * slot_count
    counts = like.new_empty(program_count, dtype=torch.int64)
    strips = like.new_empty((program_count, columns + 2), dtype=torch.int32)
    arguments.update(
        counts_ptr=counts, strips_ptr=strips, slot_count=slot_count, height=height, COLUMNS=columns
    )

    def write_runs(output: Tensor) -> None:
        arguments.update(output_ptr=output, output_length=output.shape[0])
        launch_kernel(kernel, program_count, is_writing=0, **arguments)
        counts.cumsum_(0)
        launch_kernel(kernel, program_count, is_writing=1, **arguments)

    return collect_runs(write_runs, like, mask_count, source=kernel)


@triton.jit
def get_mask_index(slot_count: tl.tensor) -> tl.tensor:
    return (tl.program_id(0) // slot_count).to(tl.int64)


@triton.jit
def get_box_rows(source: tl.tuple, box: PixelBox, left: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """`FIND_ROWS` of a source that evaluates its whole box."""
    return box.top, box.bottom


@triton.jit
def encode_runs(
    state: EncoderState,
    source: tl.tuple,
    box: PixelBox,
    FIND_ROWS: tl.constexpr,
    COMPUTE_WORDS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Count or write this program's part of the bounds of a mask that has no set pixel outside `box`."""
    program, slot = tl.program_id(0).to(tl.int64), tl.program_id(0) % state.slot_count
    is_writing = state.is_writing != 0
    bounds_offset = tl.num_programs(0) // state.slot_count + 1
    offset = tl.full((), 0, tl.int64)
    is_active = (box.left < box.right) & (box.top < box.bottom)
    if is_writing:
        offset = tl.load(state.counts_ptr + program - 1, mask=program > 0, other=0)
        end_offset = tl.load(state.counts_ptr + program)
        tl.store(state.output_ptr, offset, mask=program == 0)
        end_ptr = state.output_ptr + get_mask_index(state.slot_count) + 1
        tl.store(end_ptr, end_offset, mask=slot == state.slot_count - 1)
        is_active = (offset < end_offset) & (bounds_offset + end_offset <= state.output_length)

    if is_active:
        # The empty column at `box.right` ends a run that includes the last row.
        slot_width = ((box.right - box.left) // COLUMNS // state.slot_count + 1) * COLUMNS
        first_left = box.left + slot * slot_width
        strip_ptr, lane = state.strips_ptr + program * (COLUMNS + 2), tl.arange(0, COLUMNS)
        left = first_left
        while left < tl.minimum(first_left + slot_width, box.right + 1):
            # Stage 0 counts and stage 1 writes. The count pass saves stage 0 of the first strip.
            stage = (is_writing & (left == first_left)).to(tl.int32)
            if stage == 1:
                counts = tl.load(strip_ptr + lane)
                top, bottom = tl.load(strip_ptr + COLUMNS), tl.load(strip_ptr + COLUMNS + 1)
            else:
                counts = tl.full((COLUMNS,), 0, tl.int32)
                top, bottom = FIND_ROWS(source, box, left, COLUMNS)
            while stage <= state.is_writing:
                bounds_ptr = state.output_ptr + bounds_offset + offset + tl.cumsum(counts, 0) - counts
                counts = _scan_strip(
                    source, box, left, top, bottom, state.height, bounds_ptr, stage == 1, COMPUTE_WORDS
                )
                stage += 1
            if (state.is_writing == 0) & (left == first_left):
                tl.store(strip_ptr + lane, counts)
                tl.store(strip_ptr + COLUMNS, top)
                tl.store(strip_ptr + COLUMNS + 1, bottom)
            offset += tl.sum(counts)
            left += COLUMNS
    tl.store(state.counts_ptr + program, offset, mask=state.is_writing == 0)


@triton.jit
def _scan_strip(
    source: tl.tuple,
    box: PixelBox,
    left: tl.tensor,
    top: tl.tensor,
    bottom: tl.tensor,
    height: tl.tensor,
    bounds_ptr: tl.tensor,
    is_writing: tl.tensor,
    COMPUTE_WORDS: tl.constexpr,
) -> tl.tensor:
    """Return each column's bound count. With `is_writing`, store its bounds at its `bounds_ptr`."""
    column = left + tl.arange(0, bounds_ptr.shape[0])
    column_start = column.to(tl.int64) * height
    zeros = tl.full(column.shape, 0, tl.int32)
    counts, previous_pixel = zeros, zeros.to(tl.int64)
    top = tl.where(top < bottom, top, height)

    # A run continues from the last row of one column to the first row of the next.
    if box.bottom == height:
        has_previous = ((box.left < column) & (column <= box.right)).to(tl.int32)
        last_words, _next_row = COMPUTE_WORDS(source, left - 1, zeros + height - 1, has_previous, 1)
        previous_pixel = last_words & has_previous
        if top > 0:
            counts, previous_pixel = previous_pixel.to(tl.int32), zeros.to(tl.int64)
            if is_writing:
                tl.store(bounds_ptr, column_start, mask=counts != 0)

    row, end_row = zeros + top, tl.minimum(bottom + 1, height)
    while tl.min(row) < end_row:
        row_count = tl.where(column < box.right, bottom - row, 0)
        words, next_row = COMPUTE_WORDS(source, left, row, row_count, BAND_ROWS)
        words &= ~make_suffix_mask(row_count)
        changes = (words ^ (words << 1 | previous_pixel)) & ~make_suffix_mask(end_row - row)
        change_count = count_bits(changes).to(tl.int32)
        if is_writing:
            _store_bounds(bounds_ptr + counts, column_start + row, changes, tl.max(change_count))
        counts += change_count
        previous_pixel, row = words >> 63 & 1, next_row
    return counts


@triton.jit
def _store_bounds(
    bounds_ptr: tl.tensor, position: tl.tensor, changes: tl.tensor, max_count: tl.tensor
) -> None:
    """Store `position + i` for each set bit i of `changes`, in increasing order."""
    index = 0
    while index < max_count:
        tl.store(bounds_ptr + index, position + count_bits(~changes & (changes - 1)), mask=changes != 0)
        changes &= changes - 1
        index += 1
