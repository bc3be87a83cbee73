"""Outlines, with or without fusion, as a source of pixels for the RLE encoder."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import NO_SPILLS, define_kernel, select_block_size
from cpseg_fast.kernels.common.primitives import make_suffix_mask
from cpseg_fast.kernels.raster.edge_crossings import BAND_ROWS, pack_words, scan_band, unpack_words
from cpseg_fast.kernels.raster.outline import (
    Outline,
    Shapes,
    compute_pixel_box,
    get_shape_arguments,
    locate_instance,
)
from cpseg_fast.kernels.raster.pixel_filters import Fusion, select_channel
from cpseg_fast.kernels.raster.rle_encoder import (
    EncoderState,
    encode_runs,
    get_box_rows,
    get_mask_index,
    launch_encoder,
)
from cpseg_fast.kernels.raster.sampling import Map, exceeds_threshold
from cpseg_fast.structures import Polygons


class OutlineSource(NamedTuple):
    outline: Outline
    height: tl.tensor


class FusedSource(NamedTuple):
    outline_source: OutlineSource
    is_fused: tl.tensor
    semantic: Map
    sampling: tl.tuple


def encode_outlines(shapes: Polygons | Tensor, fusion: Fusion, size: tuple[int, int]) -> tuple[Tensor, ...]:
    shape_arguments = get_shape_arguments(shapes)
    return launch_encoder(
        outline_rle_kernel,
        shape_arguments["points_ptr"],
        len(shapes),
        size,
        columns=select_block_size(32, interpreted=128),
        max_programs=1024,  # most boxes are much narrower than the canvas, so further programs would idle
        width=size[1],
        **shape_arguments,
        **fusion.get_kernel_arguments(),
        num_warps=4 if fusion.semantic is None and isinstance(shapes, Tensor) else 8,  # 4 would spill
        **NO_SPILLS,
    )


@define_kernel()
def outline_rle_kernel(
    counts_ptr: tl.tensor,
    strips_ptr: tl.tensor,
    output_ptr: tl.tensor,
    output_length: tl.int64,
    is_writing: tl.int32,
    slot_count: tl.int32,
    height: tl.int32,
    width: tl.int32,
    points_ptr: tl.tensor,
    part_starts_ptr: tl.tensor,
    instance_starts_ptr: tl.tensor,
    holes_ptr: tl.tensor,
    contour_length: tl.int64,
    contour_stride: tl.int64,
    point_stride: tl.int64,
    axis_stride: tl.int64,
    labels_ptr: tl.tensor,
    channel_count: tl.int64,
    sampling: tl.tuple,
    min_size: tl.float64,
    maps_ptr: tl.tensor,
    map_height: tl.int32,
    map_width: tl.int32,
    channel_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    COLUMNS: tl.constexpr,
) -> None:
    state = EncoderState(counts_ptr, strips_ptr, output_ptr, output_length, is_writing, slot_count, height)
    instance = get_mask_index(slot_count)
    shapes = Shapes(
        points_ptr,
        part_starts_ptr,
        instance_starts_ptr,
        holes_ptr,
        contour_length,
        contour_stride,
        point_stride,
        axis_stride,
    )
    outline = Outline(shapes, *locate_instance(shapes, instance))
    box, shorter_side = compute_pixel_box(outline, height, width, COLUMNS)
    if maps_ptr is None:
        encode_runs(state, OutlineSource(outline, height), box, get_box_rows, _compute_outline_words, COLUMNS)
    else:
        channel, is_fused, box = select_channel(
            labels_ptr + instance, channel_count, box, shorter_side, min_size
        )
        semantic = Map(maps_ptr + channel * channel_stride, map_height, map_width, row_stride, column_stride)
        encode_runs(
            state,
            FusedSource(OutlineSource(outline, height), is_fused, semantic, sampling),
            box,
            get_box_rows,
            _compute_fused_words,
            COLUMNS,
        )


@triton.jit
def _compute_outline_words(
    source: OutlineSource, left: tl.tensor, top: tl.tensor, row_count: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """A column is constant between crossings, so the encoder skips to the next one."""
    return scan_band(source.outline, left, top, source.height)


@triton.jit
def _compute_fused_words(
    source: FusedSource, left: tl.tensor, top: tl.tensor, row_count: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    words, next_row = _compute_outline_words(source.outline_source, left, top, row_count, ROWS)
    if source.is_fused:
        # Only rows outside the outline can be skipped. A word is negative if its last row is inside.
        next_row = tl.where(words < 0, top + BAND_ROWS, next_row)
        row, column = top[None, :] + tl.arange(0, ROWS)[:, None], left + tl.arange(0, top.shape[0])[None, :]
        is_inside = unpack_words(words & ~make_suffix_mask(row_count), ROWS)
        words = pack_words(exceeds_threshold(source.semantic, source.sampling, row, column, is_inside))
    return words, next_row
