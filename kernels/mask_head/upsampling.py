"""Bilinear upsampling of a tile's logits by the integer factor UPSAMPLE.

A cell's patch is the UPSAMPLE x UPSAMPLE pixels between its center and the centers of its right and lower
neighbors. All pixels of a patch interpolate the same four logits.
"""

import triton
import triton.language as tl

from cpseg_fast.kernels.mask_head.forward import TILE_WIDTH


@triton.jit
def shift_cells(values: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """Return `values[cell + offset]` for each cell. The index wraps, so results in the halo are invalid."""
    return tl.gather(values, (tl.arange(0, values.shape[0]) + offset) & (values.shape[0] - 1), 0)


@triton.jit
def gather_corners(logits: tl.tensor, UPSAMPLE: tl.constexpr) -> tuple:
    """Return each patch's top-left, top-right, bottom-left and bottom-right logits."""
    if UPSAMPLE == 1:
        return logits, logits, logits, logits
    else:
        return (
            logits,
            shift_cells(logits, 1),
            shift_cells(logits, TILE_WIDTH),
            shift_cells(logits, TILE_WIDTH + 1),
        )


@triton.jit
def _locate_pixel(cell: tl.tensor, offset: tl.tensor, cell_count: tl.tensor, UPSAMPLE: tl.constexpr) -> tuple:
    """Along one axis, return the pixel at `offset` in a patch, its validity and the next cell's weight."""
    pixel = UPSAMPLE * cell + UPSAMPLE // 2 + offset
    weight = tl.where(cell < 0, 1.0, tl.where(cell >= cell_count - 1, 0.0, (offset + 0.5) / UPSAMPLE))
    return pixel.to(tl.int64), (pixel >= 0) & (pixel < UPSAMPLE * cell_count), weight


@triton.jit
def evaluate_patch_pixel(
    corners: tl.tuple,
    target_ptr: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    offset_y: tl.tensor,
    offset_x: tl.tensor,
    UPSAMPLE: tl.constexpr,
) -> tuple:
    """Return (probability, target, in_bounds, weight_y, weight_x) of one pixel of each cell's patch."""
    y, y_in_bounds, weight_y = _locate_pixel(row, offset_y, height, UPSAMPLE)
    x, x_in_bounds, weight_x = _locate_pixel(column, offset_x, width, UPSAMPLE)
    logit, top_right, bottom_left, bottom_right = corners
    if UPSAMPLE > 1:
        logit += weight_x * (top_right - logit)
        logit += weight_y * (bottom_left + weight_x * (bottom_right - bottom_left) - logit)
    in_bounds = y_in_bounds & x_in_bounds
    target = tl.load(target_ptr + y * row_stride + x * column_stride, mask=in_bounds, other=0) != 0
    return tl.sigmoid(logit), target, in_bounds, weight_y, weight_x
