"""Sigmoid losses that sum over logits, as in csrc/cpu/common/sigmoid_loss.h. Negative targets are ignored.

One kernel serves both passes, and each pass reads the logits once. It takes `logits_ptr`, `grad_ptr`,
`output_ptr`, `count` and `BLOCK_SIZE`, besides its own parameters. Partial sums are added in a fixed order.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import NO_SPILLS, ceil_div, launch_kernel, select_block_size
from cpseg_fast.kernels.common.primitives import round_to_dtype

_LAUNCH_OPTIONS = {"enable_fp_fusion": True, **NO_SPILLS}


def launch_forward(kernel: Any, logits: Tensor, *, sum_count: int = 1, **arguments: Any) -> Tensor:
    """Launch `kernel` with `grad_ptr=None`, and return its partial sums of shape [sum_count,programs]."""
    block_size = select_block_size(2048, interpreted=1 << 14)
    program_count = ceil_div(logits.numel(), block_size)
    partial_sums = logits.new_empty((sum_count, program_count), dtype=torch.float32)
    launch_kernel(
        kernel,
        program_count,
        logits_ptr=logits,
        grad_ptr=None,
        output_ptr=partial_sums,
        count=logits.numel(),
        BLOCK_SIZE=block_size,
        **arguments,
        **_LAUNCH_OPTIONS,
    )
    return partial_sums


def launch_backward(kernel: Any, logits: Tensor, grad: Tensor, grad_logits: Tensor, **arguments: Any) -> None:
    """Launch `kernel` to fill `grad_logits`, given the scalar gradient `grad` of the sum."""
    block_size = select_block_size(1024, interpreted=1 << 14)
    launch_kernel(
        kernel,
        ceil_div(logits.numel(), block_size),
        logits_ptr=logits,
        grad_ptr=grad,
        output_ptr=grad_logits,
        count=logits.numel(),
        BLOCK_SIZE=block_size,
        **arguments,
        **_LAUNCH_OPTIONS,
    )


@triton.jit
def compute_log1p(value: tl.tensor) -> tl.tensor:
    """Return log(1 + value) for `value` in [0, 1], by the series of 2 atanh(z), which is accurate near 0."""
    z = value / (2 + value)
    series = 2 / 13 * z * z + 2 / 11
    for power in tl.static_range(9, 0, -2):
        series = series * (z * z) + 2 / power
    return z * series


@triton.jit
def compute_sigmoid_loss(
    logits_ptr: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    gamma: tl.tensor,
    grad_ptr: tl.tensor,
    output_ptr: tl.tensor,
) -> None:
    """Store this program's partial sum or, unless `grad_ptr` is None, the gradients of its logits.

    An element's loss is `weight * sigmoid(error)^gamma * softplus(error)`, where `error` is the logit,
    negated if `target >= 1`.
    """
    mask = (offsets < count) & ~(target < 0)
    logit = tl.load(logits_ptr + offsets, mask=offsets < count, other=0.0).to(tl.float32)
    error = tl.where(mask, tl.where(target >= 1, -logit, logit), 0.0)
    odds = tl.exp(-tl.abs(error))
    log1p_odds = compute_log1p(odds)
    cross_entropy = tl.maximum(error, 0.0) + log1p_odds
    negative_log_sigmoid = tl.maximum(-error, 0.0) + log1p_odds
    focal_weight = tl.where(mask, weight * tl.exp(-gamma * tl.minimum(negative_log_sigmoid, 1e30)), 0.0)

    if grad_ptr is None:
        tl.store(output_ptr + tl.program_id(0), tl.sum(focal_weight * cross_entropy))
    else:
        max_probability = 1 / (1 + odds)
        error_probability = tl.where(error > 0, max_probability, odds * max_probability)
        target_probability = tl.where(error > 0, odds * max_probability, max_probability)
        grad_error = (
            tl.load(grad_ptr)
            * focal_weight
            * (gamma * target_probability * cross_entropy + error_probability)
        )
        grad_logit = tl.where(mask, tl.where(target >= 1, -grad_error, grad_error), 0.0)
        grad_logit = round_to_dtype(grad_logit, output_ptr.dtype.element_ty)
        tl.store(output_ptr + offsets, grad_logit, mask=offsets < count)
