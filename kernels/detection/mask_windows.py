"""CondInst's mask logits for a padded batch of detections, computed only under each detection's box.

Each detection gets a window: consecutive rows of one shared buffer. A view of that buffer with a channel
stride of 1 has a full-size map at every offset, so a channel index can align a map with any window.
`fuse_masks_rle` of the boxes' rectangles with that view then samples only cells within the windows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import NO_SPILLS, define_kernel, launch_kernel
from cpseg_fast.kernels.common.primitives import clamp
from cpseg_fast.kernels.mask_head.forward import (
    TILE_WIDTH,
    evaluate_mask_head,
    get_padded_channel_count,
    get_tile_cells,
    load_features,
)
from cpseg_fast.structures.location_grid import LocationGrid

TILE_HEIGHT = tl.constexpr(16)


class MaskWindows(NamedTuple):
    """The `contours`, `labels` and `semantic` arguments of `fuse_masks_rle`."""

    rectangles: Tensor  # [N,4,2] on pixel edges; NaN for padding rows, empty boxes and capacity overflow
    channel_index: Tensor  # [N]
    logits: Tensor  # [channels,h,w], overlapping in memory


def compute_mask_windows(
    features: Tensor,
    params: Tensor,
    boxes: Tensor | None,
    location_index: Tensor,
    grid: LocationGrid,
    *,
    size: tuple[int, int],
    scale: tuple[float, float],
    stride: int,
    reach: float,
    buffer_shape: tuple[int, int],
    required_shape: Tensor,
) -> MaskWindows:
    """Evaluate the heads `params` [N,P] on `features` [B,C,h,w] under `boxes` [N,4], or None for everywhere.

    `size` and `scale` are those of `logits_to_rle`. The zeroed `required_shape` [2] receives the smallest
    `buffer_shape` (rows, row length) that holds every window.
    """
    _, channel_count, height, width = features.shape
    buffer_rows, row_length = buffer_shape
    # A map that is aligned with a window extends at most this many elements beyond it, on either side.
    padding = height * row_length + width
    buffer = params.new_empty(buffer_rows * row_length + 2 * padding)
    windows = MaskWindows(
        rectangles=params.new_empty((len(params), 4, 2)),
        channel_index=torch.empty_like(location_index),
        logits=buffer.as_strided((len(buffer) - padding, height, width), (1, row_length, 1)),
    )
    image_stride, channel_stride, row_stride, column_stride = features.stride()
    launch_kernel(
        mask_windows_kernel,
        len(params),
        features_ptr=features,
        params_ptr=params,
        boxes_ptr=boxes,
        location_index_ptr=location_index,
        points_ptr=grid.points,
        levels_ptr=grid.levels,
        strides_ptr=grid.strides,
        buffer_ptr=buffer,
        rectangles_ptr=windows.rectangles,
        channel_index_ptr=windows.channel_index,
        required_shape_ptr=required_shape,
        image_stride=image_stride,
        channel_stride=channel_stride,
        row_stride=row_stride,
        column_stride=column_stride,
        parameter_count=params.shape[1],
        location_count=len(grid.points),
        buffer_rows=buffer_rows,
        row_length=row_length,
        padding=padding,
        height=height,
        width=width,
        canvas_height=size[0],
        canvas_width=size[1],
        stride=stride,
        scale_y=scale[0],
        scale_x=scale[1],
        reach=reach,
        CHANNELS=channel_count,
        PADDED_CHANNELS=get_padded_channel_count(channel_count),
        enable_fp_fusion=True,
        **NO_SPILLS,
    )
    return windows


@triton.jit
def _load_pixel_range(boxes_ptr: tl.tensor, offset: tl.tensor, pixel_count: tl.tensor) -> tuple:
    """Return, as floats, the range of pixels whose centers lie in a box along one axis. NaN gives none."""
    first, end = tl.zeros((), tl.float32), pixel_count.to(tl.float32)
    if boxes_ptr is not None:
        low, high = tl.load(boxes_ptr + offset), tl.load(boxes_ptr + offset + 2)
        first = clamp(tl.ceil(low - 0.5), 0.0, end)
        end = tl.where(low == low, clamp(tl.ceil(high - 0.5), 0.0, end), 0.0)
    return first, end


@triton.jit
def _get_cell_range(first: tl.tensor, end: tl.tensor, scale: tl.tensor, cell_count: tl.tensor) -> tuple:
    """Return the first cell and the number of cells that cover the bilinear taps of a range of pixels."""
    first_cell = tl.minimum(tl.maximum(first * scale - 1, 0.0).to(tl.int32), cell_count - 1)
    return first_cell, tl.minimum((end * scale + 2).to(tl.int32), cell_count) - first_cell


@define_kernel()
def mask_windows_kernel(
    features_ptr: tl.tensor,
    params_ptr: tl.tensor,
    boxes_ptr: tl.tensor,
    location_index_ptr: tl.tensor,
    points_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    strides_ptr: tl.tensor,
    buffer_ptr: tl.tensor,
    rectangles_ptr: tl.tensor,
    channel_index_ptr: tl.tensor,
    required_shape_ptr: tl.tensor,
    image_stride: tl.int64,
    channel_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    parameter_count: tl.int64,
    location_count: tl.int64,
    buffer_rows: tl.int64,
    row_length: tl.int64,
    padding: tl.int64,
    height: tl.int32,
    width: tl.int32,
    canvas_height: tl.int32,
    canvas_width: tl.int32,
    stride: tl.int32,
    scale_y: tl.float32,
    scale_x: tl.float32,
    reach: tl.float32,
    CHANNELS: tl.constexpr,
    PADDED_CHANNELS: tl.constexpr,
) -> None:
    """One program for each detection. Windows are allocated atomically; no result depends on their order."""
    detection = tl.program_id(0).to(tl.int64)
    location_index = tl.load(location_index_ptr + detection)
    corner = tl.arange(0, 4)
    corner_x = tl.full((4,), float("nan"), tl.float32)
    corner_y, channel_index = corner_x, tl.zeros((), tl.int64)
    if location_index >= 0:
        x0, x1 = _load_pixel_range(boxes_ptr, 4 * detection, canvas_width)
        y0, y1 = _load_pixel_range(boxes_ptr, 4 * detection + 1, canvas_height)
        if tl.minimum(x1 - x0, y1 - y0) > 0:
            left, column_count = _get_cell_range(x0, x1, scale_x, width)
            top, row_count = _get_cell_range(y0, y1, scale_y, height)
            first_row = tl.atomic_add(required_shape_ptr, row_count.to(tl.int64), sem="relaxed")
            tl.atomic_max(required_shape_ptr + 1, column_count.to(tl.int64), sem="relaxed")
            if tl.minimum(buffer_rows - first_row - row_count, row_length - column_count) >= 0:
                corner_x = tl.where((corner == 1) | (corner == 2), x1, x0)
                corner_y = tl.where(corner >= 2, y1, y0)
                channel_index = padding + (first_row - top) * row_length - left

                location = location_index % location_count
                image_features_ptr = features_ptr + location_index // location_count * image_stride
                center_x, center_y = (
                    tl.load(points_ptr + 2 * location),
                    tl.load(points_ptr + 2 * location + 1),
                )
                inverse_scale = 1 / (reach * tl.load(strides_ptr + tl.load(levels_ptr + location)))
                tile, tile_count_x = 0, tl.cdiv(column_count, TILE_WIDTH)
                while tile < tile_count_x * tl.cdiv(row_count, TILE_HEIGHT):
                    row, column, mask = get_tile_cells(
                        tile, tile_count_x, row_count, column_count, TILE_HEIGHT, HALO=0
                    )
                    row, column = top + row, left + column
                    features, x, y = load_features(
                        image_features_ptr,
                        channel_stride,
                        row_stride,
                        column_stride,
                        row,
                        column,
                        height,
                        width,
                        stride,
                        CHANNELS,
                        PADDED_CHANNELS,
                    )
                    dx, dy = (center_x - x) * inverse_scale, (center_y - y) * inverse_scale
                    _, _, logits = evaluate_mask_head(
                        params_ptr + detection * parameter_count, features, dx, dy, CHANNELS
                    )
                    tl.store(
                        buffer_ptr + channel_index + row.to(tl.int64) * row_length + column, logits, mask=mask
                    )
                    tile += 1
    tl.store(rectangles_ptr + 8 * detection + 2 * corner, corner_x)
    tl.store(rectangles_ptr + 8 * detection + 2 * corner + 1, corner_y)
    tl.store(channel_index_ptr + detection, channel_index)
