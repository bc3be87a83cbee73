"""Dense masks in one launch. A program writes each byte of one band of one strip of a mask exactly once.

A source of pixels is a kernel that calls `write_band` with a device function:
`COMPUTE_PIXELS(source, left, top, in_bounds)` returns the pixels from column `left` and row `top`, in the
shape of the store mask `in_bounds`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import ceil_div, launch_kernel, select_block_size
from cpseg_fast.kernels.raster.edge_crossings import BAND_ROWS
from cpseg_fast.kernels.raster.outline import PixelBox

VECTOR_BYTES = tl.constexpr(16)  # the widest store


class Band(NamedTuple):
    """The part of the output that a program writes."""

    instance: tl.tensor
    top: tl.tensor
    left: tl.tensor
    right: tl.tensor
    height: tl.tensor  # of the canvas
    width: tl.tensor


def launch_dense_writer(kernel: Any, masks: Tensor, *, strip_width: int, **arguments: Any) -> None:
    mask_count, height, width = masks.shape
    strip_width = select_block_size(strip_width, interpreted=8192)
    alignment = 1 if width % VECTOR_BYTES.value else VECTOR_BYTES.value
    launch_kernel(
        kernel,
        mask_count * ceil_div(height, BAND_ROWS.value) * ceil_div(width, strip_width),
        masks_ptr=masks,
        height=height,
        aligned_width=width // alignment,
        ALIGNMENT=alignment,
        STRIP_WIDTH=strip_width,
        CLEAR_COLUMNS=select_block_size(128, interpreted=1024),
        COLUMNS=select_block_size(32, interpreted=128),
        **arguments,
    )


@triton.jit
def locate_band(
    height: tl.tensor, aligned_width: tl.tensor, ALIGNMENT: tl.constexpr, STRIP_WIDTH: tl.constexpr
) -> Band:
    """The width is `aligned_width * ALIGNMENT`, from which the compiler infers the alignment of rows."""
    width = aligned_width * ALIGNMENT
    strip_count, band_count = (width + STRIP_WIDTH - 1) // STRIP_WIDTH, (height + BAND_ROWS - 1) // BAND_ROWS
    program = tl.program_id(0)
    instance = (program // strip_count // band_count).to(tl.int64)
    top = program // strip_count % band_count * BAND_ROWS
    left = program % strip_count * STRIP_WIDTH
    return Band(instance, top, left, tl.minimum(left + STRIP_WIDTH, width), height, width)


@triton.jit
def write_band(
    masks_ptr: tl.tensor,
    band: Band,
    source: tl.tuple,
    box: PixelBox,
    COMPUTE_PIXELS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    CLEAR_COLUMNS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write this program's band of a mask that has no set pixel outside `box`."""
    instance, top, strip_left, strip_right, height, width = band
    row = top + tl.arange(0, BAND_ROWS)[:, None]
    row_offset = (instance * height + row) * width

    # Columns in [left, right) are computed, and the rest of the strip is cleared.
    left = tl.maximum(box.left // VECTOR_BYTES * VECTOR_BYTES, strip_left)
    right = tl.minimum((box.right + VECTOR_BYTES - 1) // VECTOR_BYTES * VECTOR_BYTES, strip_right)
    overlaps = (box.left < box.right) & (left < right) & (box.top < top + BAND_ROWS) & (box.bottom > top)
    left, right = tl.where(overlaps, left, strip_right), tl.where(overlaps, right, strip_right)
    if strip_left < left:
        _clear_rows(
            masks_ptr, row_offset + strip_left, row < height, left - strip_left, ALIGNMENT, CLEAR_COLUMNS
        )
    if right < strip_right:
        _clear_rows(
            masks_ptr, row_offset + right, row < height, strip_right - right, ALIGNMENT, CLEAR_COLUMNS
        )

    while left < right:
        block_left = tl.multiple_of(left, 16)
        column = block_left + tl.arange(0, COLUMNS)[None, :]
        in_bounds = (row < height) & (column < right)
        pixels = COMPUTE_PIXELS(source, block_left, top, in_bounds)
        tl.store(masks_ptr + row_offset + column, pixels, mask=in_bounds)
        left += COLUMNS


@triton.jit
def _clear_rows(
    masks_ptr: tl.tensor,
    start: tl.tensor,
    row_mask: tl.tensor,
    length: tl.tensor,
    ALIGNMENT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Zero `length` bytes from each row's `start`. Only a row's unaligned ends get scalar stores."""
    end = start + length
    aligned_start = (start + VECTOR_BYTES - 1) // VECTOR_BYTES * VECTOR_BYTES
    aligned_end = end // VECTOR_BYTES * VECTOR_BYTES
    block = 0
    while block * COLUMNS < length:
        offsets = aligned_start + block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        tl.store(masks_ptr + offsets, 0, mask=row_mask & (offsets < aligned_end))
        block += 1
    if ALIGNMENT < VECTOR_BYTES:
        lane = tl.arange(0, VECTOR_BYTES)[None, :]
        head, tail = start + lane, aligned_end + lane
        tl.store(masks_ptr + head, 0, mask=row_mask & (head < tl.minimum(aligned_start, end)))
        tl.store(masks_ptr + tail, 0, mask=row_mask & (tail >= aligned_start) & (tail < end))
