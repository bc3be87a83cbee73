"""Contours and boxes in original image pixels, from the output layers' raw values.

The kernels round to float32 after the same operations as the PyTorch code in cpseg_fast/models/.
Exponentials, sines and fused multiply-adds are evaluated in float64 to add no error of their own.
"""

import math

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
from cpseg_fast.kernels.common.primitives import get_block_offsets
from cpseg_fast.structures.location_grid import MAX_LENGTH_EXPONENT, LocationGrid

PI = tl.constexpr(math.pi)
MAX_EXPONENT = tl.constexpr(MAX_LENGTH_EXPONENT)
TAYLOR_TERMS = tl.constexpr(12)  # the truncation error within [-pi, pi] is below 1e-13


def decode_contour_boxes(
    raw_distances: Tensor, raw_offsets: Tensor | None, location_index: Tensor, grid: LocationGrid
) -> Tensor:
    """Return the bounding boxes [M,4] of the contours that `raw_distances` and `raw_offsets` [M,R] encode."""
    boxes = raw_distances.new_empty((len(raw_distances), 4))
    _launch_contour_kernel(raw_distances, raw_offsets, location_index, grid, boxes=boxes)
    return boxes


def decode_contours(
    raw_distances: Tensor,
    raw_offsets: Tensor | None,
    location_index: Tensor,
    grid: LocationGrid,
    *,
    growth: float = 0.0,
    min_size: float = 0.0,
) -> Tensor:
    """Return contours [M,R,2], NaN in padding rows. Those at least `min_size` wide grow by `growth`."""
    contours = raw_distances.new_empty((*raw_distances.shape, 2))
    _launch_contour_kernel(
        raw_distances, raw_offsets, location_index, grid, contours=contours, growth=growth, min_size=min_size
    )
    return contours


def decode_boxes(
    raw_sides: Tensor, location_index: Tensor, grid: LocationGrid, margin: float = 0.0
) -> Tensor:
    """Return boxes [M,4] from `raw_sides` [M,4], expanded on each side by `margin` times their size."""
    boxes, block_size = raw_sides.new_empty(raw_sides.shape), select_block_size(128, interpreted=4096)
    launch_kernel(
        decode_boxes_kernel,
        ceil_div(len(boxes), block_size),
        raw_sides_ptr=raw_sides,
        boxes_ptr=boxes,
        row_count=len(boxes),
        margin=margin,
        HAS_MARGIN=margin > 0,
        BLOCK_SIZE=block_size,
        **_get_location_arguments(location_index, grid),
    )
    return boxes


def _get_location_arguments(location_index: Tensor, grid: LocationGrid) -> dict[str, Tensor | float]:
    return {
        "location_index_ptr": location_index,
        "points_ptr": grid.points,
        "levels_ptr": grid.levels,
        "level_scales_ptr": grid.level_scales,
        "strides_ptr": grid.strides,
        "location_count": len(grid.points),
        "ratio_x": grid.ratio_x,
        "ratio_y": grid.ratio_y,
    }


def _launch_contour_kernel(
    raw_distances: Tensor,
    raw_offsets: Tensor | None,
    location_index: Tensor,
    grid: LocationGrid,
    *,
    boxes: Tensor | None = None,
    contours: Tensor | None = None,
    growth: float = 0.0,
    min_size: float = 0.0,
) -> None:
    row_count, ray_count = raw_distances.shape
    ray_block_size = 1 << (ray_count - 1).bit_length()
    row_block_size = select_block_size(512, interpreted=1 << 15) // ray_block_size
    launch_kernel(
        decode_contours_kernel,
        ceil_div(row_count, row_block_size),
        raw_distances_ptr=raw_distances,
        raw_offsets_ptr=raw_offsets,
        boxes_ptr=boxes,
        contours_ptr=contours,
        row_count=row_count,
        ray_count=ray_count,
        angle_step=2 * math.pi / ray_count,
        max_offset=180 / ray_count,
        growth=growth,
        min_size=min_size,
        ROW_BLOCK_SIZE=row_block_size,
        RAY_BLOCK_SIZE=ray_block_size,
        **_get_location_arguments(location_index, grid),
        **NO_SPILLS,
    )


@triton.jit
def _decode_lengths(
    raw: tl.tensor, level: tl.tensor, level_scales_ptr: tl.tensor, strides_ptr: tl.tensor
) -> tl.tensor:
    """`DenseModel.decode_lengths`."""
    exponent = raw * tl.load(level_scales_ptr + level)
    exponent = tl.where(exponent > MAX_EXPONENT, MAX_EXPONENT, exponent)
    return tl.exp(exponent.to(tl.float64)).to(tl.float32) * (2 * tl.load(strides_ptr + level))


@triton.jit
def _multiply_add(a: tl.tensor, b: tl.tensor, addend: tl.tensor) -> tl.tensor:
    """`a * b + addend` without rounding the product. The interpreter's `tl.fma` rounds it."""
    return (a.to(tl.float64) * b.to(tl.float64) + addend.to(tl.float64)).to(tl.float32)


@triton.jit
def _compute_sin_cos(angle: tl.tensor) -> tuple:
    """For angles in [0, 2 pi]. `tl.sin` would need a local array for its argument reduction."""
    centered = angle.to(tl.float64) - tl.full((), PI, tl.float64)
    squared = centered * centered
    sine, cosine = tl.full(angle.shape, 1.0, tl.float64), tl.full(angle.shape, 1.0, tl.float64)
    for n in tl.static_range(2 * TAYLOR_TERMS, 0, -2):
        sine = 1.0 - sine * squared * tl.full((), 1 / (n * (n + 1)), tl.float64)
        cosine = 1.0 - cosine * squared * tl.full((), 1 / (n * (n - 1)), tl.float64)
    return (-centered * sine).to(tl.float32), (-cosine).to(tl.float32)


@triton.jit
def _compute_range(values: tl.tensor, mask: tl.tensor) -> tuple:
    """Return each row's minimum and maximum. As in `torch.amin`, a NaN propagates."""
    has_nan = tl.max((mask & (values != values)).to(tl.int32), 1, keep_dims=True) != 0
    is_number = mask & (values == values)
    low = tl.min(tl.where(is_number, values, float("inf")), 1, keep_dims=True)
    high = tl.max(tl.where(is_number, values, float("-inf")), 1, keep_dims=True)
    return tl.where(has_nan, float("nan"), low), tl.where(has_nan, float("nan"), high)


@triton.jit
def _scale_about_mean(values: tl.tensor, mask: tl.tensor, count: tl.tensor, growth: tl.tensor) -> tl.tensor:
    total = tl.sum(tl.where(mask, values, 0.0), 1, keep_dims=True)
    mean = tl.div_rn(total, tl.zeros_like(total) + count)
    return values + growth * (values - mean)


@define_kernel()
def decode_contours_kernel(
    raw_distances_ptr: tl.tensor,
    raw_offsets_ptr: tl.tensor,
    boxes_ptr: tl.tensor,
    contours_ptr: tl.tensor,
    location_index_ptr: tl.tensor,
    points_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    level_scales_ptr: tl.tensor,
    strides_ptr: tl.tensor,
    location_count: tl.int64,
    ratio_x: tl.float32,
    ratio_y: tl.float32,
    row_count: tl.int64,
    ray_count: tl.int32,
    angle_step: tl.float32,
    max_offset: tl.float32,
    growth: tl.float32,
    min_size: tl.float32,
    ROW_BLOCK_SIZE: tl.constexpr,
    RAY_BLOCK_SIZE: tl.constexpr,
) -> None:
    """Write `boxes_ptr`, `contours_ptr` or both; either may be None, as may `raw_offsets_ptr`."""
    row, ray = get_block_offsets(ROW_BLOCK_SIZE)[:, None], tl.arange(0, RAY_BLOCK_SIZE)[None, :]
    row_mask = row < row_count
    mask, offset = row_mask & (ray < ray_count), row * ray_count + ray
    location_index = tl.load(location_index_ptr + row, mask=row_mask, other=-1)
    x = tl.full((ROW_BLOCK_SIZE, RAY_BLOCK_SIZE), float("nan"), tl.float32)
    y = x
    if tl.max(location_index) >= 0:
        location = tl.maximum(location_index, 0) % location_count
        raw_distance = tl.load(raw_distances_ptr + offset, mask=mask, other=0.0)
        distance = _decode_lengths(
            raw_distance, tl.load(levels_ptr + location), level_scales_ptr, strides_ptr
        )
        distance = tl.where(location_index >= 0, distance, float("nan"))
        angle = ray.to(tl.float32) * angle_step
        if raw_offsets_ptr is not None:
            degrees = tl.load(raw_offsets_ptr + offset, mask=mask, other=0.0)
            degrees = tl.where(degrees > max_offset, max_offset, degrees)
            degrees = tl.where(degrees < -max_offset, -max_offset, degrees)
            angle = _multiply_add(degrees, tl.full((), PI / 180, tl.float32), angle + angle_step * 0.5)
        sine, cosine = _compute_sin_cos(angle)
        x = _multiply_add(distance, sine, tl.load(points_ptr + 2 * location)) * ratio_x
        y = _multiply_add(distance, cosine, tl.load(points_ptr + 2 * location + 1)) * ratio_y

    x0, x1 = _compute_range(x, mask)
    y0, y1 = _compute_range(y, mask)
    if boxes_ptr is not None:
        tl.store(boxes_ptr + 4 * row, x0, mask=row_mask)
        tl.store(boxes_ptr + 4 * row + 1, y0, mask=row_mask)
        tl.store(boxes_ptr + 4 * row + 2, x1, mask=row_mask)
        tl.store(boxes_ptr + 4 * row + 3, y1, mask=row_mask)
    if contours_ptr is not None:
        row_growth = tl.where((x1 - x0 >= min_size) & (y1 - y0 >= min_size), growth, 0.0)
        tl.store(contours_ptr + 2 * offset, _scale_about_mean(x, mask, ray_count, row_growth), mask=mask)
        tl.store(contours_ptr + 2 * offset + 1, _scale_about_mean(y, mask, ray_count, row_growth), mask=mask)


@define_kernel()
def decode_boxes_kernel(
    raw_sides_ptr: tl.tensor,
    boxes_ptr: tl.tensor,
    location_index_ptr: tl.tensor,
    points_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    level_scales_ptr: tl.tensor,
    strides_ptr: tl.tensor,
    location_count: tl.int64,
    ratio_x: tl.float32,
    ratio_y: tl.float32,
    row_count: tl.int64,
    margin: tl.float32,
    HAS_MARGIN: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """The columns of `raw_sides_ptr` are left, top, right and bottom. Padding rows are not written."""
    row, axis = get_block_offsets(BLOCK_SIZE)[:, None], tl.arange(0, 2)[None, :]
    location_index = tl.load(location_index_ptr + row, mask=row < row_count, other=-1)
    mask, offset = location_index >= 0, 4 * row + axis
    location = tl.maximum(location_index, 0) % location_count
    level, center = tl.load(levels_ptr + location), tl.load(points_ptr + 2 * location + axis)
    raw_near = tl.load(raw_sides_ptr + offset, mask=mask, other=0.0)
    raw_far = tl.load(raw_sides_ptr + offset + 2, mask=mask, other=0.0)
    ratio = tl.where(axis == 0, ratio_x, ratio_y)
    low = (center - _decode_lengths(raw_near, level, level_scales_ptr, strides_ptr)) * ratio
    high = (center + _decode_lengths(raw_far, level, level_scales_ptr, strides_ptr)) * ratio
    if HAS_MARGIN:
        expansion = (high - low) * margin
        low, high = low - expansion, high + expansion
    tl.store(boxes_ptr + offset, low, mask=mask)
    tl.store(boxes_ptr + offset + 2, high, mask=mask)
