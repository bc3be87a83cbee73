"""`star_dist`: a warp marches a few adjacent rays from 32 adjacent pixels until all leave their object."""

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
from cpseg_fast.kernels.common.primitives import get_block_offsets
from cpseg_fast.structures.rays import get_ray_directions

# Labels are only compared for equality, so one compiled variant serves each item size.
_DTYPE_BY_ITEMSIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def star_dist(labels: Tensor, itemsize: int, grid: tuple[int, int], distances: Tensor) -> None:
    batch_size, row_count, column_count, ray_count = distances.shape
    (_, height, width), (grid_y, grid_x) = labels.shape, grid
    directions = distances.new_empty(ray_count, 2)
    launch_kernel(
        write_ray_directions_kernel,
        1,
        directions_ptr=directions,
        VALUES=get_ray_directions(ray_count),
        num_warps=1,
    )
    block_pixels, block_rays = select_block_size(32, interpreted=1024), select_block_size(4, interpreted=32)
    pixel_count = batch_size * row_count * column_count
    launch_kernel(
        star_dist_kernel,
        (ceil_div(pixel_count, block_pixels), ceil_div(ray_count, block_rays)),
        labels_ptr=labels.view(_DTYPE_BY_ITEMSIZE[itemsize]),
        directions_ptr=directions,
        distances_ptr=distances,
        pixel_count=pixel_count,
        height=height,
        width=width,
        row_count=row_count,
        column_count=column_count,
        grid_y=grid_y,
        grid_x=grid_x,
        ray_count=ray_count,
        BLOCK_PIXELS=block_pixels,
        BLOCK_RAYS=block_rays,
        num_warps=1,
        **NO_SPILLS,
    )


@define_kernel()
def write_ray_directions_kernel(directions_ptr: tl.tensor, VALUES: tl.constexpr) -> None:
    """Store `VALUES`, which are compile-time constants because a copy from the host would synchronize."""
    for index in tl.static_range(len(VALUES)):
        tl.store(directions_ptr + index, VALUES[index])


@triton.jit
def _round_to_int32(value: tl.tensor) -> tl.tensor:
    """Round to nearest, ties to even, for |value| < 2^22. Adding 1.5 * 2^23 puts it in the mantissa."""
    return (value + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@define_kernel()
def star_dist_kernel(
    labels_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    distances_ptr: tl.tensor,
    pixel_count: tl.int64,
    height: tl.int32,
    width: tl.int32,
    row_count: tl.int32,
    column_count: tl.int32,
    grid_y: tl.int32,
    grid_x: tl.int32,
    ray_count: tl.int32,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_RAYS: tl.constexpr,
) -> None:
    pixel = get_block_offsets(BLOCK_PIXELS)[None, :]
    ray = (tl.program_id(1) * BLOCK_RAYS + tl.arange(0, BLOCK_RAYS))[:, None]
    # The remainders come from products, because a 64-bit `%` compiles to a call that uses the stack.
    flat_row = pixel // column_count
    image = flat_row // row_count
    origin_y = (flat_row - image * row_count).to(tl.int32) * grid_y
    origin_x = (pixel - flat_row * column_count).to(tl.int32) * grid_x
    image_ptr = labels_ptr + image * height * width
    label = tl.load(image_ptr + origin_y.to(tl.int64) * width + origin_x, mask=pixel < pixel_count, other=0)
    step_y = tl.load(directions_ptr + 2 * ray, mask=ray < ray_count, other=1.0)
    step_x = tl.load(directions_ptr + 2 * ray + 1, mask=ray < ray_count, other=1.0)

    is_inside = (label != 0) & (ray < ray_count)  # [BLOCK_RAYS,BLOCK_PIXELS]
    dy, dx = tl.zeros(is_inside.shape, tl.float32), tl.zeros(is_inside.shape, tl.float32)
    while tl.max(is_inside.to(tl.int32)) > 0:
        dy, dx = tl.where(is_inside, dy + step_y, dy), tl.where(is_inside, dx + step_x, dx)
        y, x = _round_to_int32(origin_y.to(tl.float32) + dy), _round_to_int32(origin_x.to(tl.float32) + dx)
        is_inside &= (y >= 0) & (y < height) & (x >= 0) & (x < width)
        is_inside &= tl.load(image_ptr + y.to(tl.int64) * width + x, mask=is_inside, other=0) == label

    # StarDist's correction for the overshoot of the last step.
    half = tl.full((BLOCK_RAYS, 1), 0.5, tl.float32)
    correction = tl.div_rn(half, tl.maximum(tl.abs(step_y), tl.abs(step_x))) - 1
    dy, dx = dy + correction * step_y, dx + correction * step_x
    distance = tl.where(label != 0, tl.sqrt_rn(dy * dy + dx * dx), 0.0)
    tl.store(
        distances_ptr + pixel * ray_count + ray, distance, mask=(pixel < pixel_count) & (ray < ray_count)
    )
