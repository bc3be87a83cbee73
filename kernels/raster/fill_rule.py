"""COCO's fill rule in closed form, as in csrc/core/fill_rule.h.

The rounding of every product and sum is part of the rule: launch without fused multiply-add.
"""

import triton
import triton.language as tl

from cpseg_fast.kernels.geometry.polygons import MAX_COORDINATE


@triton.jit
def to_subpixel(coordinate: tl.tensor) -> tl.tensor:
    """Convert a float64 coordinate to the int32 grid that is five times finer than the pixels."""
    return (5 * coordinate + 0.5).to(tl.int32)


@triton.jit
def to_pixel(subpixel: tl.tensor, extent: tl.tensor) -> tl.tensor:
    """Return the first pixel whose center is not before `subpixel`, clamped to [0, extent]."""
    return tl.minimum(tl.maximum(subpixel + 2, 0) // 5, extent)


@triton.jit
def compute_crossing_row(
    ax: tl.tensor, ay: tl.tensor, bx: tl.tensor, by: tl.tensor, column: tl.tensor, height: tl.tensor
) -> tl.tensor:
    """Return the row at which the edge between subpixel points a and b crosses `column`, if it does."""
    dx, dy = tl.where(ax == bx, 1, bx - ax), by - ay  # a vertical edge crosses no column
    is_steep = tl.abs(dx) < tl.abs(dy)
    is_reversed = tl.where(is_steep, dy, dx) < 0
    x0, y0 = tl.where(is_reversed, bx, ax).to(tl.float64), tl.where(is_reversed, by, ay).to(tl.float64)
    dy_dx, dx_dy = dy.to(tl.float64) / dx.to(tl.float64), dx.to(tl.float64) / dy.to(tl.float64)
    is_increasing = (dx < 0) == (dy < 0)
    center = (5 * column + 3).to(tl.float64)

    # A shallow edge steps along x: of the two steps around the column's center, the smaller y counts.
    shallow_y = y0 + dy_dx * (center - tl.where(is_increasing, x0 + 1, x0)) + 0.5
    # A steep edge steps along y: estimate its last step before the center, then correct that by one.
    step = tl.floor(tl.minimum(tl.maximum((center - 0.5 - x0) * dy_dx + 0.5, 0.0), 16 * MAX_COORDINATE))
    is_past_center = (x0 + dx_dy * step + 0.5 >= center) == is_increasing
    steep_y = tl.where(is_past_center, y0 - 1, y0) + step
    return to_pixel(tl.where(is_steep, steep_y, shallow_y).to(tl.int32), height)
