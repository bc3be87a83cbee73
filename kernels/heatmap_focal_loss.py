"""The penalty-reduced focal loss of Gaussian heatmaps."""

import torch
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import define_kernel
from cpseg_fast.kernels.common.primitives import get_block_offsets
from cpseg_fast.kernels.common.sigmoid_loss import compute_sigmoid_loss, launch_backward, launch_forward


def heatmap_focal_loss(logits: Tensor, targets: Tensor, loss: Tensor) -> None:
    torch.sum(launch_forward(heatmap_focal_loss_kernel, logits, targets_ptr=targets)[0], 0, out=loss)


def heatmap_focal_loss_backward(grad: Tensor, logits: Tensor, targets: Tensor, grad_logits: Tensor) -> None:
    launch_backward(heatmap_focal_loss_kernel, logits, grad, grad_logits, targets_ptr=targets)


@define_kernel("logits_ptr", "targets_ptr", "output_ptr", "count")
def heatmap_focal_loss_kernel(
    logits_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    output_ptr: tl.tensor,
    count: tl.int64,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    offsets = get_block_offsets(BLOCK_SIZE)
    target = tl.load(targets_ptr + offsets, mask=offsets < count, other=-1.0).to(tl.float32)
    penalty = tl.where(target >= 1, 1.0, (1 - target) * (1 - target))
    compute_sigmoid_loss(logits_ptr, offsets, count, target, penalty * penalty, 2.0, grad_ptr, output_ptr)
