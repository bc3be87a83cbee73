"""Upsampled maps as a source of pixels for the RLE encoder and for dense masks."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import NO_SPILLS, define_kernel, select_block_size
from cpseg_fast.kernels.raster.dense_writer import launch_dense_writer, locate_band, write_band
from cpseg_fast.kernels.raster.map_boxes import compute_pixel_range, compute_placement, load_box_side
from cpseg_fast.kernels.raster.map_sampler import (
    Cells,
    MapSource,
    compute_map_pixels,
    compute_map_words,
    find_map_rows,
)
from cpseg_fast.kernels.raster.outline import PixelBox
from cpseg_fast.kernels.raster.rle_encoder import (
    EncoderState,
    encode_runs,
    get_box_rows,
    get_mask_index,
    launch_encoder,
)
from cpseg_fast.kernels.raster.sampling import Map, get_map_arguments, make_axes
from cpseg_fast.ops.common.sampling import Sampling


class MapInputs(NamedTuple):
    maps: Tensor  # one for each instance or, with `coefficients`, the prototypes
    boxes: Tensor | None
    sampling: Sampling
    coefficients: Tensor | None = None
    # Set for box-relative masks, whose boxes replace the scale and the offset of `sampling`.
    integer_boxes: bool | None = None

    def get_kernel_arguments(self) -> dict[str, Any]:
        box_stride, coordinate_stride = (0, 0) if self.boxes is None else self.boxes.stride()
        row_stride, stride = (0, 0) if self.coefficients is None else self.coefficients.stride()
        return {
            "boxes_ptr": self.boxes,
            "box_stride": box_stride,
            "coordinate_stride": coordinate_stride,
            "integer_boxes": int(bool(self.integer_boxes)),
            "coefficients_ptr": self.coefficients,
            "coefficient_row_stride": row_stride,
            "coefficient_stride": stride,
            "sampling": self.sampling,
            "channel_count": self.maps.shape[0],
            **get_map_arguments(self.maps),
            "IS_BOX_RELATIVE": self.integer_boxes is not None,
            "num_warps": 8,  # 4 would spill registers on sm_80
            **NO_SPILLS,
        }


def encode_maps(inputs: MapInputs, size: tuple[int, int]) -> tuple[Tensor, ...]:
    return launch_encoder(
        map_rle_kernel,
        inputs.maps,
        (inputs.maps if inputs.boxes is None else inputs.boxes).shape[0],
        size,
        columns=select_block_size(32, interpreted=256),
        width=size[1],
        **inputs.get_kernel_arguments(),
    )


def write_dense_maps(inputs: MapInputs, masks: Tensor) -> None:
    launch_dense_writer(map_dense_kernel, masks, strip_width=512, **inputs.get_kernel_arguments())


@define_kernel()
def map_rle_kernel(
    counts_ptr: tl.tensor,
    strips_ptr: tl.tensor,
    output_ptr: tl.tensor,
    output_length: tl.int64,
    is_writing: tl.int32,
    slot_count: tl.int32,
    height: tl.int32,
    width: tl.int32,
    boxes_ptr: tl.tensor,
    box_stride: tl.int64,
    coordinate_stride: tl.int64,
    integer_boxes: tl.int32,
    coefficients_ptr: tl.tensor,
    coefficient_row_stride: tl.int64,
    coefficient_stride: tl.int64,
    sampling: tl.tuple,
    channel_count: tl.int64,
    maps_ptr: tl.tensor,
    map_height: tl.int32,
    map_width: tl.int32,
    channel_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    IS_BOX_RELATIVE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    state = EncoderState(counts_ptr, strips_ptr, output_ptr, output_length, is_writing, slot_count, height)
    index, maps = get_mask_index(slot_count), Map(maps_ptr, map_height, map_width, row_stride, column_stride)
    y_axis, x_axis, box, threshold = _locate_map(
        maps,
        sampling,
        height,
        width,
        boxes_ptr,
        index * box_stride,
        coordinate_stride,
        integer_boxes,
        IS_BOX_RELATIVE,
    )
    source = MapSource(
        Cells(
            maps,
            channel_count,
            channel_stride,
            index,
            coefficients_ptr,
            coefficient_row_stride,
            coefficient_stride,
        ),
        y_axis,
        x_axis,
        box,
        threshold,
    )
    if IS_BOX_RELATIVE or coefficients_ptr is not None:  # A detector's box is tight around its mask.
        encode_runs(state, source, box, get_box_rows, compute_map_words, COLUMNS)
    else:
        encode_runs(state, source, box, find_map_rows, compute_map_words, COLUMNS)


@define_kernel("masks_ptr")
def map_dense_kernel(
    masks_ptr: tl.tensor,
    height: tl.int32,
    aligned_width: tl.int32,
    boxes_ptr: tl.tensor,
    box_stride: tl.int64,
    coordinate_stride: tl.int64,
    integer_boxes: tl.int32,
    coefficients_ptr: tl.tensor,
    coefficient_row_stride: tl.int64,
    coefficient_stride: tl.int64,
    sampling: tl.tuple,
    channel_count: tl.int64,
    maps_ptr: tl.tensor,
    map_height: tl.int32,
    map_width: tl.int32,
    channel_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    IS_BOX_RELATIVE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    STRIP_WIDTH: tl.constexpr,
    CLEAR_COLUMNS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    band = locate_band(height, aligned_width, ALIGNMENT, STRIP_WIDTH)
    index, maps = band.instance, Map(maps_ptr, map_height, map_width, row_stride, column_stride)
    y_axis, x_axis, box, threshold = _locate_map(
        maps,
        sampling,
        height,
        band.width,
        boxes_ptr,
        index * box_stride,
        coordinate_stride,
        integer_boxes,
        IS_BOX_RELATIVE,
    )
    source = MapSource(
        Cells(
            maps,
            channel_count,
            channel_stride,
            index,
            coefficients_ptr,
            coefficient_row_stride,
            coefficient_stride,
        ),
        y_axis,
        x_axis,
        box,
        threshold,
    )
    write_band(masks_ptr, band, source, box, compute_map_pixels, ALIGNMENT, CLEAR_COLUMNS, COLUMNS)


@triton.jit
def _locate_map(
    maps: Map,
    sampling: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    boxes_ptr: tl.tensor,
    box_offset: tl.tensor,
    coordinate_stride: tl.tensor,
    integer_boxes: tl.tensor,
    IS_BOX_RELATIVE: tl.constexpr,
) -> tl.tuple:
    """Return an instance's y and x axes, the pixels that can be set, and the threshold."""
    threshold = tl.full((), sampling.threshold, tl.float32)
    y_axis, x_axis = make_axes(sampling, maps.height, maps.width)
    left, top, right, bottom = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32), width, height
    if boxes_ptr is not None:
        x0, x1 = load_box_side(boxes_ptr + box_offset, 2 * coordinate_stride)
        y0, y1 = load_box_side(boxes_ptr + box_offset + coordinate_stride, 2 * coordinate_stride)
        if IS_BOX_RELATIVE:
            x_axis, left, right = compute_placement(x0, x1, width, maps.width, integer_boxes, threshold)
            y_axis, top, bottom = compute_placement(y0, y1, height, maps.height, integer_boxes, threshold)
        else:
            left, right = compute_pixel_range(x0, x1, width)
            top, bottom = compute_pixel_range(y0, y1, height)
    return y_axis, x_axis, PixelBox(left, top, tl.where(top < bottom, right, 0), bottom), threshold
