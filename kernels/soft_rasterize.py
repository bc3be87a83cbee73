"""`soft_rasterize`: one program per block of one mask's pixels."""

import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import ceil_div, define_kernel, launch_kernel, select_block_size
from cpseg_fast.kernels.geometry.soft_outline import (
    EDGE_COLUMN_COUNT,
    build_soft_edge_table,
    evaluate_soft_mask,
    get_pixel_centers,
    is_valid_contour,
)
from cpseg_fast.kernels.geometry.soft_outline_backward import compute_contour_gradients


def soft_rasterize(contours: Tensor, boxes: Tensor, softness: float, masks: Tensor) -> None:
    count, height, width = masks.shape
    block_size = select_block_size(512, interpreted=4096)
    edges, scales = build_soft_edge_table(contours, boxes, height, width)
    launch_kernel(
        soft_rasterize_kernel,
        count * ceil_div(height * width, block_size),
        masks_ptr=masks,
        edges_ptr=edges,
        scales_ptr=scales,
        vertex_count=contours.shape[1],
        pixel_count=height * width,
        width=width,
        softness=softness,
        BLOCK_SIZE=block_size,
    )


def soft_rasterize_backward(
    grad: Tensor, contours: Tensor, boxes: Tensor, softness: float, grad_contours: Tensor
) -> None:
    compute_contour_gradients(contours, boxes, grad, softness, grad_contours)


@define_kernel()
def soft_rasterize_kernel(
    masks_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    vertex_count: tl.int32,
    pixel_count: tl.int64,
    width: tl.int32,
    softness: tl.float32,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    program, block_count = tl.program_id(0).to(tl.int64), (pixel_count + BLOCK_SIZE - 1) // BLOCK_SIZE
    instance, pixel = program // block_count, program % block_count * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    x, y = get_pixel_centers(pixel, width)
    edges_ptr += EDGE_COLUMN_COUNT * instance * vertex_count
    probability, _, _, _ = evaluate_soft_mask(edges_ptr, vertex_count, x, y, softness)
    probability = tl.where(is_valid_contour(scales_ptr, None, instance), probability, 0.0)
    tl.store(masks_ptr + instance * pixel_count + pixel, probability, mask=pixel < pixel_count)
