"""The Polar IoU loss. Partial sums are added in a fixed order, so results are deterministic."""

from typing import Any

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
from cpseg_fast.kernels.common.partial_sums import reduce_partial_sums
from cpseg_fast.kernels.common.primitives import get_block_offsets, round_to_dtype

MIN_SUM = tl.constexpr(1e-6)
BLOCK_RAYS = tl.constexpr(64)


def polar_iou_loss(
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None,
    avg_factor: Tensor | None,
    divisor: float,
    reduce: bool,
    loss: Tensor,
) -> None:
    program_count, tiling = _select_tiling(pred)
    output = loss.new_empty(program_count) if reduce else loss
    launch_kernel(
        polar_iou_loss_forward_kernel,
        program_count,
        pred_ptr=pred,
        target_ptr=target,
        weight_ptr=weight,
        output_ptr=output,
        REDUCE=reduce,
        **tiling,
        **NO_SPILLS,
    )
    if reduce:
        launch_kernel(
            polar_iou_loss_reduce_kernel,
            1,
            partial_sums_ptr=output,
            avg_factor_ptr=avg_factor,
            loss_ptr=loss,
            divisor=float(divisor),
            count=program_count,
        )


def polar_iou_loss_backward(
    grad: Tensor,
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None,
    avg_factor: Tensor | None,
    divisor: float,
    grad_pred: Tensor,
) -> None:
    program_count, tiling = _select_tiling(pred)
    launch_kernel(
        polar_iou_loss_backward_kernel,
        program_count,
        pred_ptr=pred,
        target_ptr=target,
        weight_ptr=weight,
        grad_pred_ptr=grad_pred,
        grad_ptr=grad,
        grad_stride=grad.stride(0) if grad.ndim else 0,
        avg_factor_ptr=avg_factor,
        divisor=float(divisor),
        **tiling,
    )


def _select_tiling(pred: Tensor) -> tuple[int, dict[str, Any]]:
    """Return the program count and the size arguments.

    The ray count is passed as `vector_count * VECTOR_SIZE`, from which the compiler infers the load width.
    """
    row_count, ray_count = pred.shape
    vector_size = 1 if ray_count % 4 else 4
    block_rows = select_block_size(16, interpreted=1024)
    return ceil_div(row_count, block_rows), {
        "row_count": row_count,
        "vector_count": ray_count // vector_size,
        "VECTOR_SIZE": vector_size,
        "BLOCK_ROWS": block_rows,
    }


@triton.jit
def sort_distances(pred: tl.tensor, target: tl.tensor) -> tl.tuple:
    """Return the elementwise maximum and minimum. A NaN in either input propagates to one of them."""
    return tl.where(target > pred, target, pred), tl.where(pred < target, pred, target)


@triton.jit
def compute_log_ratio(max_sum: tl.tensor, min_sum: tl.tensor) -> tl.tensor:
    """Return each row's unweighted loss from its sums of the maxima and of the minima."""
    max_sum = tl.where(max_sum < MIN_SUM, MIN_SUM, max_sum)
    min_sum = tl.where(min_sum < MIN_SUM, MIN_SUM, min_sum)
    return tl.log(tl.div_rn(max_sum, min_sum))


@triton.jit
def compute_distance_gradient(
    grad_loss: tl.tensor, pred: tl.tensor, target: tl.tensor, max_sum: tl.tensor, min_sum: tl.tensor
) -> tl.tensor:
    """Return the gradient of `pred` [rows,rays]. It is 0 in a skipped row, whose sums are 0."""
    grad_max = tl.where(max_sum < MIN_SUM, 0.0, tl.div_rn(grad_loss, max_sum))[:, None]
    grad_min = tl.where(min_sum < MIN_SUM, 0.0, tl.div_rn(-grad_loss, min_sum))[:, None]
    return tl.where(pred > target, grad_max, tl.where(pred < target, grad_min, 0.5 * (grad_max + grad_min)))


@triton.jit
def _load_weights(weight_ptr: tl.tensor, row: tl.tensor, row_count: tl.tensor) -> tl.tensor:
    """Return the rows' weights: 1 if `weight_ptr` is None, and 0 past `row_count`."""
    mask = row < row_count
    return mask.to(tl.float32) if weight_ptr is None else tl.load(weight_ptr + row, mask=mask, other=0.0)


@triton.jit
def _load_divisor(avg_factor_ptr: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    return tl.full((), divisor, tl.float32) if avg_factor_ptr is None else tl.load(avg_factor_ptr)


@triton.jit
def _load_distances(
    pred_ptr: tl.tensor, target_ptr: tl.tensor, offsets: tl.tensor, mask: tl.tensor
) -> tl.tuple:
    pred = tl.load(pred_ptr + offsets, mask=mask, other=0.0)
    target = tl.load(target_ptr + offsets, mask=mask, other=0.0)
    return pred.to(tl.float32), target.to(tl.float32)


@triton.jit
def _sum_distances(
    pred_ptr: tl.tensor, target_ptr: tl.tensor, row: tl.tensor, row_mask: tl.tensor, ray_count: tl.tensor
) -> tl.tuple:
    """Return each row's sum of the elementwise maxima, and that of the minima."""
    max_sums = tl.full((row.shape[0], BLOCK_RAYS), 0, tl.float32)
    min_sums = max_sums
    block_index = 0
    while block_index * BLOCK_RAYS < ray_count:
        ray = block_index * BLOCK_RAYS + tl.arange(0, BLOCK_RAYS)[None, :]
        mask = row_mask[:, None] & (ray < ray_count)
        pred, target = _load_distances(pred_ptr, target_ptr, row[:, None] * ray_count + ray, mask)
        maximum, minimum = sort_distances(pred, target)
        max_sums += maximum
        min_sums += minimum
        block_index += 1
    return tl.sum(max_sums, 1), tl.sum(min_sums, 1)


@define_kernel("pred_ptr", "target_ptr")
def polar_iou_loss_forward_kernel(
    pred_ptr: tl.tensor,
    target_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    output_ptr: tl.tensor,
    row_count: tl.int64,
    vector_count: tl.int32,
    REDUCE: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    row = get_block_offsets(BLOCK_ROWS)
    weight = _load_weights(weight_ptr, row, row_count)
    max_sum, min_sum = _sum_distances(pred_ptr, target_ptr, row, weight != 0, vector_count * VECTOR_SIZE)
    loss = weight * compute_log_ratio(max_sum, min_sum)
    if REDUCE:
        tl.store(output_ptr + tl.program_id(0), tl.sum(loss))
    else:
        tl.store(output_ptr + row, loss, mask=row < row_count)


@define_kernel()
def polar_iou_loss_reduce_kernel(
    partial_sums_ptr: tl.tensor,
    avg_factor_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    divisor: tl.float32,
    count: tl.int32,
) -> None:
    total = reduce_partial_sums(partial_sums_ptr, count)
    denominator = _load_divisor(avg_factor_ptr, divisor)
    tl.store(loss_ptr, tl.where(denominator == 0, 0.0, total / denominator))


@define_kernel("pred_ptr", "target_ptr", "grad_pred_ptr")
def polar_iou_loss_backward_kernel(
    pred_ptr: tl.tensor,
    target_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    grad_pred_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    grad_stride: tl.int64,
    avg_factor_ptr: tl.tensor,
    divisor: tl.float32,
    row_count: tl.int64,
    vector_count: tl.int32,
    VECTOR_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    row, ray_count = get_block_offsets(BLOCK_ROWS), vector_count * VECTOR_SIZE
    weight = _load_weights(weight_ptr, row, row_count)
    denominator = _load_divisor(avg_factor_ptr, divisor)
    row_mask = tl.where(denominator == 0, 0.0, weight) != 0
    max_sum, min_sum = _sum_distances(pred_ptr, target_ptr, row, row_mask, ray_count)
    grad_loss = tl.div_rn(
        weight * tl.load(grad_ptr + row * grad_stride, mask=row_mask, other=0.0), denominator
    )
    block_index = 0
    while block_index * BLOCK_RAYS < ray_count:
        ray = block_index * BLOCK_RAYS + tl.arange(0, BLOCK_RAYS)[None, :]
        offsets = row[:, None] * ray_count + ray
        pred, target = _load_distances(pred_ptr, target_ptr, offsets, row_mask[:, None] & (ray < ray_count))
        grad_pred = compute_distance_gradient(grad_loss, pred, target, max_sum, min_sum)
        grad_pred = round_to_dtype(grad_pred, grad_pred_ptr.dtype.element_ty)
        tl.store(grad_pred_ptr + offsets, grad_pred, mask=(row < row_count)[:, None] & (ray < ray_count))
        block_index += 1
