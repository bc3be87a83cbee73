"""Outlines, with or without fusion, as a source of pixels for dense masks."""

import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import NO_SPILLS, define_kernel
from cpseg_fast.kernels.raster.dense_writer import launch_dense_writer, locate_band, write_band
from cpseg_fast.kernels.raster.edge_crossings import BAND_ROWS, scan_band, unpack_words
from cpseg_fast.kernels.raster.outline import (
    Outline,
    Shapes,
    compute_pixel_box,
    get_shape_arguments,
    locate_instance,
)
from cpseg_fast.kernels.raster.outline_source import FusedSource, OutlineSource
from cpseg_fast.kernels.raster.pixel_filters import Fusion, select_channel
from cpseg_fast.kernels.raster.sampling import Map, exceeds_threshold
from cpseg_fast.structures import Polygons


def rasterize_dense(shapes: Polygons | Tensor, fusion: Fusion, masks: Tensor) -> None:
    launch_dense_writer(
        rasterize_dense_kernel,
        masks,
        strip_width=512 if fusion.semantic is None else 1024,
        **get_shape_arguments(shapes),
        **fusion.get_kernel_arguments(),
        num_warps=4 if fusion.semantic is None else 8,  # fusion would spill registers with 4
        **NO_SPILLS,
    )


@define_kernel("masks_ptr")
def rasterize_dense_kernel(
    masks_ptr: tl.tensor,
    height: tl.int32,
    aligned_width: tl.int32,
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
    ALIGNMENT: tl.constexpr,
    STRIP_WIDTH: tl.constexpr,
    CLEAR_COLUMNS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    band = locate_band(height, aligned_width, ALIGNMENT, STRIP_WIDTH)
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
    outline = Outline(shapes, *locate_instance(shapes, band.instance))
    box, shorter_side = compute_pixel_box(outline, height, band.width, COLUMNS)
    if maps_ptr is None:
        write_band(
            masks_ptr,
            band,
            OutlineSource(outline, height),
            box,
            _compute_outline_pixels,
            ALIGNMENT,
            CLEAR_COLUMNS,
            COLUMNS,
        )
    else:
        channel, is_fused, box = select_channel(
            labels_ptr + band.instance, channel_count, box, shorter_side, min_size
        )
        semantic = Map(maps_ptr + channel * channel_stride, map_height, map_width, row_stride, column_stride)
        write_band(
            masks_ptr,
            band,
            FusedSource(OutlineSource(outline, height), is_fused, semantic, sampling),
            box,
            _compute_fused_pixels,
            ALIGNMENT,
            CLEAR_COLUMNS,
            COLUMNS,
        )


@triton.jit
def _compute_outline_pixels(
    source: OutlineSource, left: tl.tensor, top: tl.tensor, in_bounds: tl.tensor
) -> tl.tensor:
    tops = tl.full((in_bounds.shape[1],), 0, tl.int32) + top
    words, _next_row = scan_band(source.outline, left, tops, source.height)
    return unpack_words(words, BAND_ROWS)


@triton.jit
def _compute_fused_pixels(
    source: FusedSource, left: tl.tensor, top: tl.tensor, in_bounds: tl.tensor
) -> tl.tensor:
    pixels = _compute_outline_pixels(source.outline_source, left, top, in_bounds)
    if source.is_fused:
        row, column = top + tl.arange(0, BAND_ROWS)[:, None], left + tl.arange(0, pixels.shape[1])[None, :]
        pixels = exceeds_threshold(source.semantic, source.sampling, row, column, pixels & in_bounds)
    return pixels
