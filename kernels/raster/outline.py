"""One instance of a `Polygons` or of a tensor of contours, which kernels read in place."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.geometry.polygons import compute_point_bounds, load_points
from cpseg_fast.kernels.raster.fill_rule import to_pixel, to_subpixel
from cpseg_fast.structures import Polygons


class PixelBox(NamedTuple):
    """The pixels `[left, right) x [top, bottom)`."""

    left: tl.tensor
    top: tl.tensor
    right: tl.tensor
    bottom: tl.tensor


class Shapes(NamedTuple):
    """The kernel parameters of `get_shape_arguments`. For contours, the three pointers to parts are None."""

    points_ptr: tl.tensor
    part_starts_ptr: tl.tensor
    instance_starts_ptr: tl.tensor
    holes_ptr: tl.tensor
    contour_length: tl.tensor
    contour_stride: tl.tensor
    point_stride: tl.tensor
    axis_stride: tl.tensor


class Outline(NamedTuple):
    """`Outline(shapes, *locate_instance(shapes, instance))`. Triton 3.6 cannot return a tuple with None."""

    shapes: Shapes
    points_ptr: tl.tensor
    first_point: tl.tensor
    end_point: tl.tensor
    first_part: tl.tensor
    end_part: tl.tensor


def get_shape_arguments(shapes: Polygons | Tensor) -> dict[str, Any]:
    """Return the kernel arguments that make up a `Shapes`."""
    if isinstance(shapes, Tensor):
        points, parts, contour_length = shapes, None, shapes.shape[1]
        contour_stride, point_stride, axis_stride = shapes.stride()
    else:
        points, parts, contour_length = shapes.points, shapes, 0
        contour_stride, point_stride, axis_stride = 0, 2, 1
    return {
        "points_ptr": points,
        "part_starts_ptr": None if parts is None else parts.part_starts,
        "instance_starts_ptr": None if parts is None else parts.instance_starts,
        "holes_ptr": None if parts is None else parts.holes,
        "contour_length": contour_length,
        "contour_stride": contour_stride,
        "point_stride": point_stride,
        "axis_stride": axis_stride,
    }


@triton.jit
def locate_instance(shapes: Shapes, instance: tl.tensor) -> tl.tuple:
    """Return the fields of `Outline` after `shapes`. A contour has one part."""
    if shapes.part_starts_ptr is None:
        first_part, end_part = tl.full((), 0, tl.int64), tl.full((), 1, tl.int64)
        first_point, end_point = first_part, shapes.contour_length.to(tl.int64)
    else:
        first_part = tl.load(shapes.instance_starts_ptr + instance)
        end_part = tl.load(shapes.instance_starts_ptr + instance + 1)
        first_point = tl.load(shapes.part_starts_ptr + first_part)
        end_point = tl.load(shapes.part_starts_ptr + end_part)
    return shapes.points_ptr + instance * shapes.contour_stride, first_point, end_point, first_part, end_part


@triton.jit
def load_subpixel_points(outline: Outline, index: tl.tensor, mask: tl.tensor) -> tl.tuple:
    x, y, _is_finite = load_points(
        outline.points_ptr, index, mask, outline.shapes.point_stride, outline.shapes.axis_stride
    )
    return to_subpixel(x), to_subpixel(y)


@triton.jit
def compute_pixel_box(
    outline: Outline, height: tl.tensor, width: tl.tensor, POINTS: tl.constexpr
) -> tl.tuple:
    """Return the box of the pixels that `outline` can set, and the shorter side of its unclipped bounds.

    The box is empty for an outline that has no points or a coordinate that is not finite.
    """
    first_point = tl.full((1,), 0, tl.int64) + outline.first_point
    x0, y0, x1, y1, is_valid = compute_point_bounds(
        outline.points_ptr,
        first_point,
        outline.end_point - first_point,
        POINTS,
        outline.shapes.point_stride,
        outline.shapes.axis_stride,
    )
    box = PixelBox(
        tl.max(to_pixel(to_subpixel(x0), width)),
        tl.max(to_pixel(to_subpixel(y0), height)),
        tl.max(tl.where(is_valid, to_pixel(to_subpixel(x1), width), 0)),
        tl.max(to_pixel(to_subpixel(y1), height)),
    )
    return box, tl.max(tl.minimum(x1 - x0, y1 - y0))
