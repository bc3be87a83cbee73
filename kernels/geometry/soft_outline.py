"""Soft masks of contours on the pixel grids of their boxes, as in csrc/cpu/geometry/soft_outline.h.

One launch builds an edge table. Each thread then holds a few pixels and loops over the edges, and the whole
warp loads each edge from one address.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast import checks
from cpseg_fast.kernels.common.launch import define_kernel, launch_kernel
from cpseg_fast.kernels.common.primitives import clamp
from cpseg_fast.kernels.geometry.polygons import MAX_COORDINATE

MIN_BOX_SIZE = tl.constexpr(checks.MIN_BOX_SIZE)

# Columns of the edge table, in mask pixels. The tangent and the normal are unit vectors.
START_X, START_Y, TANGENT_X, TANGENT_Y, NORMAL_X, NORMAL_Y, LENGTH, END_Y, EDGE_COLUMN_COUNT = map(
    tl.constexpr, range(9)
)


def build_soft_edge_table(contours: Tensor, boxes: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """Return the edge table [N,K,8] and the image-to-mask scales [N,2], which are 0 for an empty mask."""
    count, vertex_count, _ = contours.shape
    edges = contours.new_empty(count, vertex_count, EDGE_COLUMN_COUNT.value)
    scales = contours.new_empty(count, 2)
    launch_kernel(
        build_soft_edge_table_kernel,
        count,
        contours_ptr=contours,
        boxes_ptr=boxes,
        edges_ptr=edges,
        scales_ptr=scales,
        vertex_count=vertex_count,
        height=height,
        width=width,
        BLOCK_SIZE=64,
        num_warps=2,
    )
    return edges, scales


def view_bool_as_uint8(maps: Tensor) -> Tensor:
    return maps.view(torch.uint8) if maps.dtype == torch.bool else maps


@triton.jit
def _transform_to_mask(coordinate: tl.tensor, box_start: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return (clamp(coordinate, -MAX_COORDINATE, MAX_COORDINATE) - box_start) * scale


@define_kernel()
def build_soft_edge_table_kernel(
    contours_ptr: tl.tensor,
    boxes_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    vertex_count: tl.int32,
    height: tl.int32,
    width: tl.int32,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    instance = tl.program_id(0).to(tl.int64)
    contours_ptr += 2 * instance * vertex_count
    edges_ptr += EDGE_COLUMN_COUNT * instance * vertex_count
    boxes_ptr += 4 * instance
    x0, y0 = tl.load(boxes_ptr), tl.load(boxes_ptr + 1)
    box_width, box_height = tl.load(boxes_ptr + 2) - x0, tl.load(boxes_ptr + 3) - y0
    scale_x, scale_y = (
        tl.div_rn(width.to(tl.float32), box_width),
        tl.div_rn(height.to(tl.float32), box_height),
    )
    # `x - x` is 0 for a finite x and NaN otherwise, so `error` stays 0 only for a valid box and contour.
    error = (box_width - box_width) + (box_height - box_height)
    error = tl.where(tl.minimum(box_width, box_height) >= MIN_BOX_SIZE, error, 1.0)
    block_start = 0
    while block_start < vertex_count:
        vertex = tl.minimum(block_start + tl.arange(0, BLOCK_SIZE), vertex_count - 1)
        start_ptr, end_ptr = contours_ptr + 2 * vertex, contours_ptr + 2 * ((vertex + 1) % vertex_count)
        x, y = tl.load(start_ptr), tl.load(start_ptr + 1)
        error += tl.sum((x - x) + (y - y))
        x, y = _transform_to_mask(x, x0, scale_x), _transform_to_mask(y, y0, scale_y)
        end_y = _transform_to_mask(tl.load(end_ptr + 1), y0, scale_y)
        dx, dy = _transform_to_mask(tl.load(end_ptr), x0, scale_x) - x, end_y - y
        length = tl.sqrt_rn(dx * dx + dy * dy)
        tangent_x = tl.where(length > 0, tl.div_rn(dx, length), 1.0)
        tangent_y = tl.where(length > 0, tl.div_rn(dy, length), 0.0)
        # The normal points toward smaller x, or toward smaller y for a horizontal edge, for either winding.
        sign = tl.where((tangent_y > 0) | ((tangent_y == 0) & (tangent_x < 0)), 1.0, -1.0)
        edge_ptr = edges_ptr + EDGE_COLUMN_COUNT * vertex
        tl.store(edge_ptr + START_X, x)
        tl.store(edge_ptr + START_Y, y)
        tl.store(edge_ptr + TANGENT_X, tangent_x)
        tl.store(edge_ptr + TANGENT_Y, tangent_y)
        tl.store(edge_ptr + NORMAL_X, -tangent_y * sign)
        tl.store(edge_ptr + NORMAL_Y, tangent_x * sign)
        tl.store(edge_ptr + LENGTH, length)
        tl.store(edge_ptr + END_Y, end_y)
        block_start += BLOCK_SIZE
    tl.store(scales_ptr + 2 * instance, tl.where(error == 0, scale_x, 0.0))
    tl.store(scales_ptr + 2 * instance + 1, tl.where(error == 0, scale_y, 0.0))


@triton.jit
def get_pixel_centers(pixel: tl.tensor, width: tl.tensor) -> tuple:
    """Return the x and y of the pixels with the row-major indices `pixel`."""
    row = pixel // width
    return (pixel - row * width).to(tl.float32) + 0.5, row.to(tl.float32) + 0.5


@triton.jit
def project_onto_edge(edge_ptr: tl.tensor, x: tl.tensor, y: tl.tensor) -> tuple:
    """Return the nearest point's position along the edge, and (x, y)'s tangent and normal offsets from it."""
    x, y = x - tl.load(edge_ptr + START_X), y - tl.load(edge_ptr + START_Y)
    projection = tl.fma(tl.load(edge_ptr + TANGENT_X), x, tl.load(edge_ptr + TANGENT_Y) * y)
    position = tl.minimum(tl.maximum(projection, 0.0), tl.load(edge_ptr + LENGTH))
    normal_offset = tl.fma(tl.load(edge_ptr + NORMAL_X), x, tl.load(edge_ptr + NORMAL_Y) * y)
    return position, projection - position, normal_offset


@triton.jit
def evaluate_soft_mask(
    edges_ptr: tl.tensor, edge_count: tl.tensor, x: tl.tensor, y: tl.tensor, softness: tl.tensor
) -> tuple:
    """Return each pixel's probability, its derivative by the distance, the distance and the nearest edge."""
    min_squared_distance = tl.full(x.shape, float("inf"), tl.float32)
    nearest_edge = tl.zeros(x.shape, tl.int32)
    is_inside, edge = nearest_edge != 0, 0
    while edge < edge_count:
        edge_ptr = edges_ptr + EDGE_COLUMN_COUNT * edge
        _, tangent_offset, normal_offset = project_onto_edge(edge_ptr, x, y)
        squared_distance = tl.fma(tangent_offset, tangent_offset, normal_offset * normal_offset)
        nearest_edge = tl.where(squared_distance < min_squared_distance, edge, nearest_edge)
        min_squared_distance = tl.minimum(squared_distance, min_squared_distance)
        crosses_row = (tl.load(edge_ptr + START_Y) <= y) != (tl.load(edge_ptr + END_Y) <= y)
        is_inside ^= crosses_row & (normal_offset > 0)
        edge += 1
    distance = tl.sqrt(min_squared_distance)
    odds = tl.exp(-distance / softness)
    sigmoid = 1 / (1 + odds)
    derivative = sigmoid * odds * sigmoid / softness
    probability = tl.where(is_inside, sigmoid, odds * sigmoid)
    return probability, tl.where(is_inside, derivative, -derivative), distance, nearest_edge


@triton.jit
def is_valid_contour(scales_ptr: tl.tensor, weight_ptr: tl.tensor, instance: tl.tensor) -> tl.tensor:
    """Return whether `instance` has a valid box and contour and, if there are weights, a nonzero weight."""
    is_valid = tl.load(scales_ptr + 2 * instance) != 0
    if weight_ptr is not None:
        is_valid &= tl.load(weight_ptr + instance) != 0
    return is_valid


@triton.jit
def load_map_values(pixel_ptr: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load a map as float32. A uint8 map is binary: every nonzero value becomes 1."""
    values = tl.load(pixel_ptr, mask=mask, other=0)
    return (values != 0 if values.dtype == tl.uint8 else values).to(tl.float32)
