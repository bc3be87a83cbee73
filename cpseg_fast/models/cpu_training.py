"""Batch norm and ReLU in one C++ kernel, for a network that trains on a CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from cpseg_fast import _native
from cpseg_fast.checks import KERNEL_FLOAT_DTYPES
from cpseg_fast.models.cpu_convolution import can_use_training_kernels, is_cpu_float32, to_channels_last


def apply_training_block(conv: nn.Module, norm: nn.Module, x: Tensor) -> Tensor:
    """Return `relu(norm(conv(x)))`, with the C++ kernels where they apply, and with PyTorch elsewhere."""
    x = conv(x)
    if can_use_training_kernels(x) and _can_fuse_norm(norm, x):
        return BatchNormRelu.apply(x, norm.weight, norm.bias, norm)
    return F.relu(norm(x), inplace=True)


class BatchNormRelu(torch.autograd.Function):
    """`relu(norm(x))` for a `BatchNorm2d` in training mode. The result is channels-last."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any) -> Tensor:
        x = to_channels_last(x)
        out, statistics = torch.empty_like(x), weight.new_empty((2, x.shape[1]))
        _native.cpu.batch_norm_relu(
            x, weight, bias, norm.running_mean, norm.running_var, norm.momentum, norm.eps, statistics, out
        )
        norm.num_batches_tracked.numpy()[()] += 1  # several times faster than add_
        ctx.save_for_backward(x, weight, bias, statistics)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, statistics = ctx.saved_tensors
        gradients = torch.empty_like(x), torch.empty_like(weight), torch.empty_like(bias)
        _native.cpu.batch_norm_relu_backward(to_channels_last(grad), x, weight, bias, statistics, *gradients)
        return *gradients, None


def _can_fuse_norm(norm: nn.Module, x: Tensor) -> bool:
    return (
        type(norm) is nn.BatchNorm2d
        and norm.training
        and "forward" not in vars(norm)  # `exclude_from_batch_norm` replaces it
        and norm.momentum is not None
        and is_cpu_float32(norm.weight)
        and is_cpu_float32(norm.running_mean)
        and x.dtype in KERNEL_FLOAT_DTYPES
        and x.numel() > x.shape[1] == norm.num_features
    )
