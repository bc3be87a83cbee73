"""How a box restricts or positions a map on the canvas, as in csrc/cpu."""

import triton
import triton.language as tl

from cpseg_fast import checks
from cpseg_fast.kernels.common.primitives import clamp
from cpseg_fast.kernels.raster.sampling import Axis

MAX_COORDINATE = tl.constexpr(float(checks.MAX_COORDINATE))


@triton.jit
def load_box_side(low_ptr: tl.tensor, high_offset: tl.tensor) -> tl.tuple:
    """Return a box's two coordinates along one axis, in float32 unless they are float64."""
    low, high = tl.load(low_ptr), tl.load(low_ptr + high_offset)
    if low.dtype != tl.float64:
        low, high = low.to(tl.float32), high.to(tl.float32)
    return low, high


@triton.jit
def compute_pixel_range(low: tl.tensor, high: tl.tensor, extent: tl.tensor) -> tl.tuple:
    """Return the range of the pixels whose centers lie in `[low, high)`. NaN makes it empty."""
    return _clip_range(tl.ceil(low - 0.5), tl.where(low < high, tl.ceil(high - 0.5), 0.0), extent)


@triton.jit
def compute_placement(
    low: tl.tensor,
    high: tl.tensor,
    extent: tl.tensor,
    side: tl.tensor,
    integer_boxes: tl.tensor,
    threshold: tl.tensor,
) -> tl.tuple:
    """Return the axis of a box-relative mask with a border of zeros, and the pixels that can be set."""
    limit, cell_count = extent.to(low.dtype), side.to(low.dtype)
    is_valid = (low > -float("inf")) & (high < float("inf")) & (low < high) & (low < limit) & (high > 0)
    low, high = clamp(low, -MAX_COORDINATE, MAX_COORDINATE), clamp(high, -MAX_COORDINATE, MAX_COORDINATE)
    if integer_boxes != 0:  # The box grows by the border, and its corners are truncated to inclusive pixels.
        center, radius = (high + low) * 0.5, (high - low) * 0.5 * _divide(cell_count + 2, cell_count)
        first = (center - radius).to(tl.int32).to(low.dtype)
        end = (center + radius).to(tl.int32).to(low.dtype) + 1
        low, high, cell_count = first, end, cell_count + 2
    else:  # Samples are nonzero up to half a cell outside the box.
        cell_size = _divide(high - low, cell_count)
        first = tl.where(threshold < 0, 0.0, tl.floor(low - cell_size))
        end = tl.where(threshold < 0, limit, tl.ceil(high + cell_size))
    scale = _divide(cell_count.to(tl.float32), (high - low).to(tl.float32))
    first_pixel, end_pixel = _clip_range(first, tl.where(is_valid, end, 0.0), extent)
    return (
        Axis(scale, (1 - integer_boxes).to(tl.float32), low.to(tl.float32), side + 2),
        first_pixel,
        end_pixel,
    )


@triton.jit
def _clip_range(first: tl.tensor, end: tl.tensor, extent: tl.tensor) -> tl.tuple:
    limit = extent.to(first.dtype)
    return clamp(first, 0.0, limit).to(tl.int32), clamp(end, 0.0, limit).to(tl.int32)


@triton.jit
def _divide(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Divide with IEEE rounding. `/` is approximate in float32."""
    return dividend / divisor if dividend.dtype == tl.float64 else tl.div_rn(dividend, divisor)
