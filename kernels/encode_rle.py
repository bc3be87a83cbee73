"""Dense masks as a source of pixels for the RLE encoder."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import NO_SPILLS, define_kernel, select_block_size
from cpseg_fast.kernels.raster.edge_crossings import BAND_ROWS, pack_words
from cpseg_fast.kernels.raster.outline import PixelBox
from cpseg_fast.kernels.raster.rle_encoder import EncoderState, encode_runs, get_mask_index, launch_encoder
from cpseg_fast.kernels.raster.sampling import Map, load_tile

_INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class DenseSource(NamedTuple):
    pixels: Map
    groups_ptr: tl.tensor  # the same memory, with as many adjacent pixels to an element as alignment allows


def encode_rle(masks: Tensor) -> tuple[Tensor, ...]:
    masks = masks.view(torch.uint8)
    mask_count, height, width = masks.shape
    mask_stride, row_stride, column_stride = masks.stride()
    alignment = math.gcd(8, width, masks.data_ptr(), masks.storage_offset(), mask_stride, row_stride)
    return launch_encoder(
        encode_rle_kernel,
        masks,
        mask_count,
        (height, width),
        columns=select_block_size(64, interpreted=512),
        width=width,
        masks_ptr=masks,
        groups_ptr=masks.view(_INTEGER_DTYPES[alignment if column_stride == 1 else 1]),
        mask_stride=mask_stride,
        row_stride=row_stride,
        column_stride=column_stride,
        num_warps=8,
        **NO_SPILLS,
    )


@define_kernel()
def encode_rle_kernel(
    counts_ptr: tl.tensor,
    strips_ptr: tl.tensor,
    output_ptr: tl.tensor,
    output_length: tl.int64,
    is_writing: tl.int32,
    slot_count: tl.int32,
    height: tl.int32,
    width: tl.int32,
    masks_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    mask_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    COLUMNS: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = groups_ptr.dtype.element_ty.primitive_bitwidth // 8
    state = EncoderState(counts_ptr, strips_ptr, output_ptr, output_length, is_writing, slot_count, height)
    mask_offset = get_mask_index(slot_count) * mask_stride
    pixels = Map(masks_ptr + mask_offset, height, width, row_stride, column_stride)
    source = DenseSource(pixels, groups_ptr + mask_offset // GROUP)
    box = PixelBox(tl.full((), 0, tl.int32), tl.full((), 0, tl.int32), width, height)
    encode_runs(state, source, box, _find_dense_rows, _compute_dense_words, COLUMNS)


@triton.jit
def _find_dense_rows(source: DenseSource, box: PixelBox, left: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """The one pass over every pixel, which reads up to eight of them as one integer."""
    GROUP: tl.constexpr = source.groups_ptr.dtype.element_ty.primitive_bitwidth // 8
    ROWS: tl.constexpr = 32 * GROUP
    pixels = source.pixels
    group = left // GROUP + tl.arange(0, COLUMNS // GROUP)[None, :]
    column_ptr = source.groups_ptr + group.to(tl.int64) * pixels.column_stride
    top = tl.full((ROWS, COLUMNS // GROUP), 0, tl.int32) + box.bottom
    bottom = tl.full((ROWS, COLUMNS // GROUP), 0, tl.int32)
    block_start = 0
    while block_start < box.bottom:
        row = block_start + tl.arange(0, ROWS)[:, None]
        mask = (row < box.bottom) & (group * GROUP < box.right)
        is_set = load_tile(column_ptr + row.to(tl.int64) * (pixels.row_stride // GROUP), mask) != 0

        top, bottom = tl.where(is_set, tl.minimum(top, row), top), tl.where(is_set, row + 1, bottom)
        block_start += ROWS
    return tl.min(top), tl.max(bottom)


@triton.jit
def _compute_dense_words(
    source: DenseSource, left: tl.tensor, top: tl.tensor, row_count: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    pixels = source.pixels
    bit, column = tl.arange(0, ROWS)[:, None], left + tl.arange(0, top.shape[0])
    top_ptr = pixels.ptr + top.to(tl.int64) * pixels.row_stride + column.to(tl.int64) * pixels.column_stride
    pixel_ptr = top_ptr[None, :] + bit.to(tl.int64) * pixels.row_stride
    return pack_words(load_tile(pixel_ptr, bit < row_count[None, :]) != 0), top + BAND_ROWS
