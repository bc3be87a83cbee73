"""The dice loss and its gradient from per-instance sums, as in csrc/cpu/common/dice.h.

Several programs per instance store partial sums, and a second launch adds them in a fixed order.
"""

import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import define_kernel, launch_kernel

MAX_PARTIAL_SUMS = 64


def reduce_dice_loss(partial_sums: Tensor, weight: Tensor | None, loss: Tensor, sums: Tensor) -> None:
    """Reduce `partial_sums` [N,S,2] to `loss` [N], and to its numerator and denominator in `sums` [N,2]."""
    count, partial_count, _ = partial_sums.shape
    launch_kernel(
        reduce_dice_loss_kernel,
        count,
        partial_sums_ptr=partial_sums,
        weight_ptr=weight,
        loss_ptr=loss,
        sums_ptr=sums,
        partial_count=partial_count,
        BLOCK_SIZE=MAX_PARTIAL_SUMS,
        num_warps=1,
    )


@triton.jit
def store_partial_sums(
    partial_sums_ptr: tl.tensor, intersection: tl.tensor, squares: tl.tensor, is_valid: tl.tensor
) -> None:
    """Store this program's sums of `p * t` and `p^2 + t^2`. The latter is -1 for an invalid instance."""
    partial_sums_ptr += 2 * (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1))
    tl.store(partial_sums_ptr, tl.sum(intersection))
    tl.store(partial_sums_ptr + 1, tl.where(is_valid, tl.sum(squares), -1.0))


@triton.jit
def load_dice_gradient(
    sums_ptr: tl.tensor, grad_loss_ptr: tl.tensor, weight_ptr: tl.tensor, instance: tl.tensor
) -> tuple:
    """Return the factors of a pixel's gradient, `probability_factor * p + target_factor * t`."""
    denominator = tl.load(sums_ptr + 2 * instance + 1)
    target_factor = -2 * tl.load(grad_loss_ptr + instance) / denominator
    if weight_ptr is not None:
        target_factor *= tl.load(weight_ptr + instance)
    return -target_factor * (tl.load(sums_ptr + 2 * instance) / denominator), target_factor


@define_kernel()
def reduce_dice_loss_kernel(
    partial_sums_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    partial_count: tl.int32,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    instance, index = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SIZE)
    partial_sums_ptr += 2 * (instance * partial_count + index)
    numerator = 2 * tl.sum(tl.load(partial_sums_ptr, mask=index < partial_count, other=0.0))
    denominator = tl.sum(tl.load(partial_sums_ptr + 1, mask=index < partial_count, other=0.0)) + 1e-5
    tl.store(sums_ptr + 2 * instance, numerator)
    tl.store(sums_ptr + 2 * instance + 1, denominator)
    loss = 1 - numerator / denominator
    if weight_ptr is not None:
        loss *= tl.load(weight_ptr + instance)
    tl.store(loss_ptr + instance, tl.where(denominator < 0, 0.0, loss))
