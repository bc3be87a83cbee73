"""The sigmoid focal loss of integer labels."""

import torch
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import define_kernel
from cpseg_fast.kernels.common.primitives import get_block_offsets
from cpseg_fast.kernels.common.sigmoid_loss import compute_sigmoid_loss, launch_backward, launch_forward


def focal_loss(logits: Tensor, labels: Tensor, alpha: float, gamma: float, loss: Tensor) -> None:
    torch.sum(compute_focal_partial_sums(logits, labels, alpha, gamma), 0, out=loss)


def compute_focal_partial_sums(logits: Tensor, labels: Tensor, alpha: float, gamma: float) -> Tensor:
    """Return each program's sum of the losses of contiguous `logits` [...,C], with shape [programs]."""
    return launch_forward(
        focal_loss_kernel, logits, labels_ptr=labels, class_count=logits.shape[-1], alpha=alpha, gamma=gamma
    )[0]


def focal_loss_backward(
    grad: Tensor, logits: Tensor, labels: Tensor, alpha: float, gamma: float, grad_logits: Tensor
) -> None:
    launch_backward(
        focal_loss_kernel,
        logits,
        grad,
        grad_logits,
        labels_ptr=labels,
        class_count=logits.shape[-1],
        alpha=alpha,
        gamma=gamma,
    )


@define_kernel("logits_ptr", "output_ptr", "count")
def focal_loss_kernel(
    logits_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    output_ptr: tl.tensor,
    count: tl.int64,
    class_count: tl.int32,
    alpha: tl.float32,
    gamma: tl.float32,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """A block spans rows, for any `class_count`. Only `block_start` needs a 64-bit division."""
    block_start, offsets = tl.program_id(0).to(tl.int64) * BLOCK_SIZE, get_block_offsets(BLOCK_SIZE)
    local_offsets = (block_start % class_count).to(tl.int32) + tl.arange(0, BLOCK_SIZE)
    row = block_start // class_count + local_offsets // class_count
    label = tl.load(labels_ptr + row, mask=offsets < count, other=-2)
    target = tl.where(label < -1, -1.0, (label == local_offsets % class_count).to(tl.float32))
    weight = tl.where(alpha < 0, 1.0, tl.where(target > 0, alpha, 1 - alpha))
    compute_sigmoid_loss(logits_ptr, offsets, count, target, weight, gamma, grad_ptr, output_ptr)
