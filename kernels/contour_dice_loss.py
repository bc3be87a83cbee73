"""`contour_dice_loss`: several programs per contour accumulate the dice sums over its pixels."""

import torch
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.dice import MAX_PARTIAL_SUMS, reduce_dice_loss, store_partial_sums
from cpseg_fast.kernels.common.launch import ceil_div, define_kernel, launch_kernel, select_block_size
from cpseg_fast.kernels.geometry.soft_outline import (
    EDGE_COLUMN_COUNT,
    build_soft_edge_table,
    evaluate_soft_mask,
    get_pixel_centers,
    is_valid_contour,
    load_map_values,
    view_bool_as_uint8,
)
from cpseg_fast.kernels.geometry.soft_outline_backward import compute_contour_gradients


def contour_dice_loss(
    contours: Tensor,
    boxes: Tensor,
    targets: Tensor,
    weight: Tensor | None,
    softness: float,
    loss: Tensor,
    gradients: Tensor | None,
) -> None:
    count, height, width = targets.shape
    block_size = select_block_size(512, interpreted=4096)
    grid = count, min(ceil_div(height * width, block_size), MAX_PARTIAL_SUMS)
    sums, partial_sums = loss.new_empty(count, 2), loss.new_empty(*grid, 2)
    edges, scales = build_soft_edge_table(contours, boxes, height, width)
    launch_kernel(
        contour_dice_loss_kernel,
        grid,
        edges_ptr=edges,
        scales_ptr=scales,
        targets_ptr=view_bool_as_uint8(targets),
        weight_ptr=weight,
        partial_sums_ptr=partial_sums,
        vertex_count=contours.shape[1],
        pixel_count=height * width,
        width=width,
        softness=softness,
        BLOCK_SIZE=block_size,
    )
    reduce_dice_loss(partial_sums, weight, loss, sums)
    if gradients is not None:
        ones = torch.ones_like(loss)
        compute_contour_gradients(
            contours, boxes, targets, softness, gradients, sums=sums, grad_loss=ones, weight=weight
        )


@define_kernel()
def contour_dice_loss_kernel(
    edges_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    partial_sums_ptr: tl.tensor,
    vertex_count: tl.int32,
    pixel_count: tl.int64,
    width: tl.int32,
    softness: tl.float32,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    instance, block_start = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64) * BLOCK_SIZE
    edges_ptr += EDGE_COLUMN_COUNT * instance * vertex_count
    intersection, squares = tl.zeros([BLOCK_SIZE], tl.float32), tl.zeros([BLOCK_SIZE], tl.float32)
    if is_valid_contour(scales_ptr, weight_ptr, instance):
        while block_start < pixel_count:
            pixel = block_start + tl.arange(0, BLOCK_SIZE)
            x, y = get_pixel_centers(pixel, width)
            probability, _, _, _ = evaluate_soft_mask(edges_ptr, vertex_count, x, y, softness)
            target = load_map_values(targets_ptr + instance * pixel_count + pixel, pixel < pixel_count)
            intersection += probability * target
            squares += tl.where(pixel < pixel_count, probability * probability + target * target, 0.0)
            block_start += tl.num_programs(1) * BLOCK_SIZE
    # An invalid contour has sums of 0, for which the loss equals `weight`.
    store_partial_sums(partial_sums_ptr, intersection, squares, is_valid=True)
