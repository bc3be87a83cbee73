"""The contour gradients of `soft_rasterize` and `contour_dice_loss`, which recomputes the nearest edges."""

import torch
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.dice import load_dice_gradient
from cpseg_fast.kernels.common.launch import ceil_div, define_kernel, launch_kernel, select_block_size
from cpseg_fast.kernels.common.primitives import accumulate_atomic
from cpseg_fast.kernels.geometry.polygons import MAX_COORDINATE
from cpseg_fast.kernels.geometry.soft_outline import (
    EDGE_COLUMN_COUNT,
    LENGTH,
    NORMAL_X,
    NORMAL_Y,
    TANGENT_X,
    TANGENT_Y,
    build_soft_edge_table,
    evaluate_soft_mask,
    get_pixel_centers,
    is_valid_contour,
    load_map_values,
    project_onto_edge,
    view_bool_as_uint8,
)

_MAX_PARTIAL_GRADIENTS = 16  # per contour


def compute_contour_gradients(
    contours: Tensor,
    boxes: Tensor,
    maps: Tensor,
    softness: float,
    grad_contours: Tensor,
    *,
    sums: Tensor | None = None,
    grad_loss: Tensor | None = None,
    weight: Tensor | None = None,
) -> None:
    """Write `grad_contours`. `maps` is the masks' gradient or, with `sums` and `grad_loss`, the targets."""
    (count, height, width), vertex_count = maps.shape, contours.shape[1]
    block_size = select_block_size(256, interpreted=4096)
    grid = count, min(ceil_div(height * width, block_size), _MAX_PARTIAL_GRADIENTS)
    partial_grads = contours.new_zeros(*grid, vertex_count, 2)
    edges, scales = build_soft_edge_table(contours, boxes, height, width)
    launch_kernel(
        soft_outline_backward_kernel,
        grid,
        contours_ptr=contours,
        edges_ptr=edges,
        scales_ptr=scales,
        maps_ptr=view_bool_as_uint8(maps),
        sums_ptr=sums,
        grad_loss_ptr=grad_loss,
        weight_ptr=weight,
        partial_grads_ptr=partial_grads,
        vertex_count=vertex_count,
        pixel_count=height * width,
        width=width,
        softness=softness,
        BLOCK_PIXELS=block_size,
        BLOCK_VERTICES=select_block_size(8, interpreted=64),
        num_warps=2,
    )
    torch.sum(partial_grads, 1, out=grad_contours)


@define_kernel()
def soft_outline_backward_kernel(
    contours_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    maps_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    grad_loss_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    partial_grads_ptr: tl.tensor,
    vertex_count: tl.int32,
    pixel_count: tl.int64,
    width: tl.int32,
    softness: tl.float32,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_VERTICES: tl.constexpr,
) -> None:
    """Add each pixel's gradient to both vertices of its nearest edge, in this program's partial gradient."""
    instance, block_start = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64) * BLOCK_PIXELS
    contours_ptr += 2 * instance * vertex_count
    edges_ptr += EDGE_COLUMN_COUNT * instance * vertex_count
    partial_grads_ptr += 2 * (instance * tl.num_programs(1) + tl.program_id(1)) * vertex_count
    if is_valid_contour(scales_ptr, weight_ptr, instance):
        while block_start < pixel_count:
            pixel = block_start + tl.arange(0, BLOCK_PIXELS)
            in_bounds = pixel < pixel_count
            x, y = get_pixel_centers(pixel, width)
            probability, derivative, distance, nearest_edge = evaluate_soft_mask(
                edges_ptr, vertex_count, x, y, softness
            )
            grad_probability = load_map_values(maps_ptr + instance * pixel_count + pixel, in_bounds)
            if sums_ptr is not None:  # the loaded values are the targets
                probability_factor, target_factor = load_dice_gradient(
                    sums_ptr, grad_loss_ptr, weight_ptr, instance
                )
                grad_probability = probability_factor * probability + target_factor * grad_probability
            # Negated, because moving the edge toward a pixel reduces the distance.
            grad_distance = tl.where(in_bounds, -derivative * grad_probability, 0.0)

            # The gradient of the nearest point on the edge.
            edge_ptr = edges_ptr + EDGE_COLUMN_COUNT * nearest_edge
            position, tangent_offset, normal_offset = project_onto_edge(edge_ptr, x, y)
            grad_per_length = grad_distance / tl.maximum(distance, 1e-12)
            grad_tangent = tangent_offset * grad_per_length
            grad_normal = tl.where(normal_offset > 0, grad_distance, -grad_distance)
            grad_normal = tl.where(tangent_offset != 0, normal_offset * grad_per_length, grad_normal)
            grad_x = grad_tangent * tl.load(edge_ptr + TANGENT_X) + grad_normal * tl.load(edge_ptr + NORMAL_X)
            grad_y = grad_tangent * tl.load(edge_ptr + TANGENT_Y) + grad_normal * tl.load(edge_ptr + NORMAL_Y)
            end_fraction = tl.where(position > 0, position / tl.load(edge_ptr + LENGTH), 0.0)[None, :]
            start_vertex = nearest_edge[None, :]
            end_vertex = tl.where(nearest_edge + 1 < vertex_count, nearest_edge + 1, 0)[None, :]

            first_vertex = 0
            while first_vertex < vertex_count:
                vertex = first_vertex + tl.arange(0, BLOCK_VERTICES)
                fraction = tl.where(start_vertex == vertex[:, None], 1 - end_fraction, 0.0)
                fraction += tl.where(end_vertex == vertex[:, None], end_fraction, 0.0)
                for axis in tl.static_range(2):
                    grad_vertex = tl.sum(fraction * (grad_y if axis else grad_x)[None, :], 1)
                    grad_vertex *= tl.load(scales_ptr + 2 * instance + axis)
                    coordinate = tl.load(
                        contours_ptr + 2 * vertex + axis, mask=vertex < vertex_count, other=2 * MAX_COORDINATE
                    )
                    is_unclamped = tl.abs(coordinate) <= MAX_COORDINATE
                    accumulate_atomic(partial_grads_ptr + 2 * vertex + axis, grad_vertex, mask=is_unclamped)
                first_vertex += BLOCK_VERTICES
            block_start += tl.num_programs(1) * BLOCK_PIXELS
