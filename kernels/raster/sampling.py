"""The sampling rule, as in csrc/core/sampling.h: bilinear, in float32, along x and then along y."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.primitives import clamp


class Map(NamedTuple):
    """One [h,w] channel of a tensor."""

    ptr: tl.tensor
    height: tl.tensor
    width: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor


class Axis(NamedTuple):
    """The mapping from canvas pixels to map cells along one axis."""

    scale: tl.tensor  # cells per pixel
    offset: tl.tensor  # in cells
    origin: tl.tensor  # in pixels
    cell_count: tl.tensor


def get_map_arguments(maps: Tensor | None) -> dict[str, Any]:
    """Return the kernel arguments for [C,h,w] `maps`. Triton would specialize on integers in a tuple."""
    _, height, width = (0, 0, 0) if maps is None else maps.shape
    channel_stride, row_stride, column_stride = (0, 0, 0) if maps is None else maps.stride()
    return {
        "maps_ptr": maps,
        "map_height": height,
        "map_width": width,
        "channel_stride": channel_stride,
        "row_stride": row_stride,
        "column_stride": column_stride,
    }


@triton.jit
def make_axes(sampling: tl.tuple, map_height: tl.tensor, map_width: tl.tensor) -> tl.tuple:
    """Return the y and x axes of a `Sampling`."""
    origin = tl.full((), 0, tl.float32)
    scale_y, offset_y = tl.full((), sampling.scale_y, tl.float32), tl.full((), sampling.offset_y, tl.float32)
    scale_x, offset_x = tl.full((), sampling.scale_x, tl.float32), tl.full((), sampling.offset_x, tl.float32)
    return Axis(scale_y, offset_y, origin, map_height), Axis(scale_x, offset_x, origin, map_width)


@triton.jit
def compute_tap(pixel: tl.tensor, axis: Axis) -> tl.tuple:
    """Return the cells before and after `pixel`, and the interpolation weight of the second."""
    position = (pixel.to(tl.float32) + 0.5 - axis.origin) * axis.scale - 0.5 + axis.offset
    position = clamp(position, 0.0, (axis.cell_count - 1).to(tl.float32))
    before = position.to(tl.int32)
    return before, tl.minimum(before + 1, axis.cell_count - 1), position - before


@triton.jit
def load_tile(tile_ptr: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load [rows,columns] with adjacent threads on adjacent columns, and 0 where `mask` is false.

    For unknown strides, Triton 3.6 puts adjacent threads on adjacent rows. A flat load leaves it no choice.
    """
    SIZE: tl.constexpr = tile_ptr.shape[0] * tile_ptr.shape[1]
    flat_mask = tl.reshape(tl.broadcast_to(mask, tile_ptr.shape), (SIZE,))
    return tl.reshape(tl.load(tl.reshape(tile_ptr, (SIZE,)), mask=flat_mask, other=0), tile_ptr.shape)


@triton.jit
def clamp_logits(logits: tl.tensor) -> tl.tensor:
    """Clamp, so that interpolating infinite logits gives no NaN. NaN becomes the lower limit."""
    return clamp(logits.to(tl.float32), -1e30, 1e30)


@triton.jit
def load_logits(logits_ptr: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return clamp_logits(load_tile(logits_ptr, mask))


@triton.jit
def exceeds_threshold(
    logits: Map, sampling: tl.tuple, row: tl.tensor, column: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Return `mask` and whether each pixel's sample is above `sampling.threshold`."""
    y_axis, x_axis = make_axes(sampling, logits.height, logits.width)
    above, below, weight_y = compute_tap(row, y_axis)
    left, right, weight_x = compute_tap(column, x_axis)
    left_ptr = logits.ptr + left.to(tl.int64) * logits.column_stride
    right_ptr = logits.ptr + right.to(tl.int64) * logits.column_stride
    above, below = above.to(tl.int64) * logits.row_stride, below.to(tl.int64) * logits.row_stride
    a, b = load_logits(left_ptr + above, mask), load_logits(right_ptr + above, mask)
    c, d = load_logits(left_ptr + below, mask), load_logits(right_ptr + below, mask)
    upper, lower = a + weight_x * (b - a), c + weight_x * (d - c)
    return mask & (upper + weight_y * (lower - upper) > tl.full((), sampling.threshold, tl.float32))
