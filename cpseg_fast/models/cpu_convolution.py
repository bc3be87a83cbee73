"""Convolutions with C++ forward and backward kernels, for a network that trains in float32 on a CPU."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from cpseg_fast import _native
from cpseg_fast._dispatch.backends import select_backend
from cpseg_fast._dispatch.eager import is_eager
from cpseg_fast._dispatch.torch_internals import is_transform_active

WINOGRAD_TILE_SIDE = 4
MIN_WINOGRAD_CHANNELS = 8
MAX_WINOGRAD_CHANNELS = 256  # the transformed weights are four times as large, and are read for every block
MIN_TILES_PER_CHANNEL = 0.25  # with fewer tiles, transforming the weights costs more than it saves
MAX_DIRECT_WEIGHT_COUNT = 9 * 96 * 128  # the weights and their gradient must stay in the L2 cache


def use_training_convolutions(network: nn.Module) -> None:
    """Make each `nn.Conv2d` of `network` a `TrainingConv2d`, which has the same attributes and state."""
    if _native.INSTRUCTION_SET == "portable":  # that build has no fused multiply-add
        return
    for layer in network.modules():
        if type(layer) is nn.Conv2d and _has_supported_geometry(layer):
            layer.__class__ = TrainingConv2d


class TrainingConv2d(nn.Conv2d):
    """Uses the C++ kernels if gradients are enabled and they are faster, and PyTorch's otherwise."""

    def forward(self, input: Tensor) -> Tensor:
        weight, stride = self.weight, self.stride[0]
        if not (
            can_use_training_kernels(input)
            and input.dtype == torch.float32
            and input.shape[1] == weight.shape[1]
            and is_cpu_float32(weight)
            and not torch.is_autocast_enabled("cpu")
        ):
            return super().forward(input)
        if (weight.shape[2], stride, self.padding[0]) == (3, 1, 1) and _prefers_winograd(input, weight):
            return WinogradConv.apply(input, weight, self.bias)
        # The direct backward kernel divides whole images among the threads.
        if weight.numel() <= MAX_DIRECT_WEIGHT_COUNT and input.shape[0] >= torch.get_num_threads():
            return DirectConv.apply(input, weight, self.bias, stride, self.padding[0])
        return super().forward(input)


class WinogradConv(torch.autograd.Function):
    """`F.conv2d(x, weight, bias, padding=1)` for a 3x3 `weight`. The result is channels-last."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = to_channels_last(x)
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight, bias, stride=1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad = ctx.saved_tensors, to_channels_last(grad)
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        grad_x = grad_weight = None
        if needs_weight:
            grad_weight = torch.empty_like(weight, memory_format=torch.channels_last)
            _native.cpu.winograd_weight_backward(grad, x, grad_weight)
        if needs_x:  # NumPy flips without a copy
            grad_x = _convolve(grad, weight.detach().numpy().swapaxes(0, 1)[..., ::-1, ::-1], None, stride=1)
        return grad_x, grad_weight, grad.sum((0, 2, 3)) if needs_bias else None


class DirectConv(torch.autograd.Function):
    """`F.conv2d(x, weight, bias, stride, padding)` for a square `weight`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int
    ) -> Tensor:
        x = to_channels_last(x)
        ctx.save_for_backward(x, weight)
        ctx.geometry = stride, padding
        if (weight.shape[2], padding) in ((1, 0), (3, 1)):
            return _convolve(x, weight, bias, stride)
        return F.conv2d(x, weight, bias, stride, padding)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (needs_x, _, needs_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
        weight = to_channels_last(weight)
        gradients = (
            torch.empty_like(x) if needs_x else None,
            torch.empty_like(weight),
            weight.new_empty(weight.shape[0]) if needs_bias else None,
        )
        _native.cpu.direct_conv_backward(to_channels_last(grad), x, weight, *ctx.geometry, *gradients)
        return *gradients, None, None


def can_use_training_kernels(x: Tensor) -> bool:
    """Return whether `x` is a batch of feature maps in an eager forward pass with gradients on a CPU."""
    return (
        torch.is_grad_enabled()
        and is_eager(x)
        and x.is_cpu
        and x.ndim == 4
        and x.numel() > 0
        and not is_transform_active()
        and select_backend(x) == "cpu"
    )


def is_cpu_float32(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_cpu and tensor.dtype == torch.float32


def to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _has_supported_geometry(conv: nn.Conv2d) -> bool:
    pairs = conv.kernel_size, conv.stride, conv.padding
    return (
        (conv.groups, conv.dilation, conv.padding_mode) == (1, (1, 1), "zeros")
        and all(isinstance(pair, tuple) and pair[0] == pair[1] for pair in pairs)
        and int(conv.padding[0]) < conv.kernel_size[0]
    )


def _prefers_winograd(x: Tensor, weight: Tensor) -> bool:
    batch_size, _, height, width = x.shape
    tile_count = batch_size * math.ceil(height / WINOGRAD_TILE_SIDE) * math.ceil(width / WINOGRAD_TILE_SIDE)
    fewer_channels, more_channels = sorted(weight.shape[:2])
    max_channels = min(MAX_WINOGRAD_CHANNELS, tile_count / MIN_TILES_PER_CHANNEL)
    return fewer_channels >= MIN_WINOGRAD_CHANNELS and more_channels <= max_channels


def _convolve(x: Tensor, weight: Any, bias: Tensor | None, stride: int) -> Tensor:
    """`weight` is a tensor or an array of side 1 or 3, and the padding is half of that side."""
    batch_size, _, height, width = x.shape
    shape = batch_size, weight.shape[0], (height - 1) // stride + 1, (width - 1) // stride + 1
    output = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    _native.cpu.convolve(x, weight, stride, None, None, 0.0, None, bias, False, None, 0, None, output)
    return output
