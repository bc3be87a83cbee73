"""Device functions of the mask head's backward pass over one tile of one instance."""

import triton
import triton.language as tl

from cpseg_fast.kernels.common.launch import get_dot_precision
from cpseg_fast.kernels.common.primitives import accumulate_atomic
from cpseg_fast.kernels.mask_head.forward import (
    HIDDEN_CHANNELS,
    TILE_WIDTH,
    accumulate_matmul,
    get_parameter_pointers,
)
from cpseg_fast.kernels.mask_head.upsampling import evaluate_patch_pixel, gather_corners, shift_cells

WARP_COUNT = tl.constexpr(8)


@triton.jit
def backpropagate_dice_loss(
    logits: tl.tensor,
    target_ptr: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    probability_factor: tl.tensor,
    target_factor: tl.tensor,
    UPSAMPLE: tl.constexpr,
) -> tl.tensor:
    """Return the gradient of `logits`, through the upsampling, for the factors of `load_dice_gradient`."""
    corners = gather_corners(logits, UPSAMPLE)
    grad_logits = tl.zeros_like(logits)
    grad_top_right, grad_bottom_left, grad_bottom_right = grad_logits, grad_logits, grad_logits
    for offset_y in range(UPSAMPLE):  # not unrolled: 16 pixels would spill
        for offset_x in tl.static_range(UPSAMPLE):
            probability, target, in_bounds, weight_y, weight_x = evaluate_patch_pixel(
                corners,
                target_ptr,
                row_stride,
                column_stride,
                row,
                column,
                height,
                width,
                offset_y,
                offset_x,
                UPSAMPLE,
            )
            grad_probability = probability_factor * probability + tl.where(target, target_factor, 0.0)
            grad_pixel = tl.where(in_bounds, grad_probability * probability * (1 - probability), 0.0)
            if UPSAMPLE == 1:
                grad_logits = grad_pixel
            else:
                grad_bottom = weight_y * grad_pixel
                grad_logits += (1 - weight_x) * (grad_pixel - grad_bottom)
                grad_top_right += weight_x * (grad_pixel - grad_bottom)
                grad_bottom_left += (1 - weight_x) * grad_bottom
                grad_bottom_right += weight_x * grad_bottom
    if UPSAMPLE > 1:
        grad_logits += (
            shift_cells(grad_top_right, -1)
            + shift_cells(grad_bottom_left, -TILE_WIDTH)
            + shift_cells(grad_bottom_right, -TILE_WIDTH - 1)
        )
    return grad_logits


@triton.jit
def _sum_outer_products(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return `a @ b.T` for a [A, cells] and b [B, cells], with the cells split among the warps."""
    a = tl.reshape(a, (a.shape[0], WARP_COUNT, a.shape[1] // WARP_COUNT)).permute(1, 0, 2)
    b = tl.reshape(b, (b.shape[0], WARP_COUNT, b.shape[1] // WARP_COUNT)).permute(1, 2, 0)
    return tl.sum(tl.dot(a, b, input_precision=get_dot_precision()), 0)


@triton.jit
def backpropagate_mask_head(
    params_ptr: tl.tensor,
    grad_params_ptr: tl.tensor,
    grad_features: tl.tensor,
    grad_logits: tl.tensor,
    features: tl.tensor,
    dx: tl.tensor,
    dy: tl.tensor,
    hidden1: tl.tensor,
    hidden2: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Add the parameters' gradient to `grad_params_ptr`, and return `grad_features` plus the features'."""
    weight1_ptr, weight2_ptr, weight3_ptr, _, _, _ = get_parameter_pointers(params_ptr, CHANNELS)
    grad_weight1_ptr, grad_weight2_ptr, grad_weight3_ptr, grad_bias1_ptr, grad_bias2_ptr, grad_bias3_ptr = (
        get_parameter_pointers(grad_params_ptr, CHANNELS)
    )
    unit, column = tl.arange(0, HIDDEN_CHANNELS)[:, None], tl.arange(0, HIDDEN_CHANNELS)[None, :]
    channel = tl.arange(0, features.shape[0])
    # Rows 0 and 1 are the relative coordinates. The others are ones, the input of a bias.
    extra_inputs = tl.where(unit == 0, dx[None, :], tl.where(unit == 1, dy[None, :], 1.0))

    accumulate_atomic(grad_bias3_ptr, tl.sum(grad_logits))
    accumulate_atomic(grad_weight3_ptr + unit, tl.sum(hidden2 * grad_logits[None, :], 1)[:, None])

    grad_hidden2 = tl.where(hidden2 <= 0, 0.0, tl.load(weight3_ptr + unit) * grad_logits[None, :])
    accumulate_atomic(
        grad_weight2_ptr + unit * HIDDEN_CHANNELS + column, _sum_outer_products(grad_hidden2, hidden1)
    )
    accumulate_atomic(
        grad_bias2_ptr + unit + 0 * column, _sum_outer_products(grad_hidden2, extra_inputs), mask=column == 2
    )

    grad_hidden1 = accumulate_matmul(0.0, weight2_ptr + unit, HIDDEN_CHANNELS, grad_hidden2, HIDDEN_CHANNELS)
    grad_hidden1 = tl.where(hidden1 <= 0, 0.0, grad_hidden1)
    grad_weight1_ptr += unit * (CHANNELS + 2)
    accumulate_atomic(
        grad_weight1_ptr + 2 + channel[None, :],
        _sum_outer_products(grad_hidden1, features),
        mask=channel[None, :] < CHANNELS,
    )
    accumulate_atomic(
        tl.where(column < 2, grad_weight1_ptr + column, grad_bias1_ptr + unit),
        _sum_outer_products(grad_hidden1, extra_inputs),
        mask=column < 3,
    )
    # Padding channels repeat the last channel and are never stored.
    weight1_ptr += 2 + tl.minimum(channel[:, None], CHANNELS - 1)
    return accumulate_matmul(grad_features, weight1_ptr, CHANNELS + 2, grad_hidden1, HIDDEN_CHANNELS)
