"""Convolutions with a norm, a ReLU and a sum, which inference on a CPU folds into one kernel call.

`regions` is int64 [N,5] as (image, x0, y0, x1, y1): the only pixels of the result that the caller will read.
The others may be uninitialized. The input must be initialized up to `REGION_MARGIN` pixels around them.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from cpseg_fast import _native
from cpseg_fast._dispatch.backends import select_backend
from cpseg_fast._dispatch.eager import can_bypass_dispatcher
from cpseg_fast.models.cpu_convolution import WINOGRAD_TILE_SIDE, to_channels_last
from cpseg_fast.models.cpu_training import apply_training_block

MIN_INPUT_TO_WEIGHT_RATIO = 2  # below this, scaling the weights costs more than normalizing the output
MAX_NATIVE_WEIGHT_COUNT = 9 * 256 * 256  # the native kernel streams all weights for every 24 tiles
MIN_NATIVE_PIXELS_PER_CHANNEL = 2  # input pixels per output channel; with fewer, packing dominates
REGION_MARGIN = WINOGRAD_TILE_SIDE  # the rest of a tile, and the filter's radius


class ConvBlock(nn.Sequential):
    """A convolution, a norm and a ReLU."""

    def forward(self, x: Tensor, addend: Tensor | None = None, regions: np.ndarray | None = None) -> Tensor:
        conv, norm, _ = self
        return apply_conv_block(conv, norm, x, addend, regions)


def apply_conv_block(
    conv: nn.Module,
    norm: nn.Module,
    x: Tensor,
    addend: Tensor | None = None,
    regions: np.ndarray | None = None,
) -> Tensor:
    """Return `addend + relu(norm(conv(x)))`. Folded weights are not cached, so they are never stale."""
    assert isinstance(conv, nn.Conv2d)
    if norm.training or not _is_cpu_inference(x):
        y = apply_training_block(conv, norm, x)
    elif isinstance(norm, nn.BatchNorm2d) and _supports_native_kernel(conv, x):
        return _convolve_natively(conv, x, norm=norm, addend=addend, regions=regions)
    elif isinstance(norm, nn.BatchNorm2d) and x.numel() >= MIN_INPUT_TO_WEIGHT_RATIO * conv.weight.numel():
        assert norm.running_mean is not None and norm.running_var is not None
        weight, bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        y = F.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups).relu_()
    else:
        y = norm(apply_conv(conv, x)).relu_()
    return y if addend is None else addend + y


def apply_conv(conv: nn.Module, x: Tensor, coarser: Tensor | None = None) -> Tensor:
    """Return `conv(x)`, plus the map `coarser` at twice its resolution."""
    assert isinstance(conv, nn.Conv2d)
    if _supports_native_kernel(conv, x):
        return _convolve_natively(conv, x, addend=coarser, addend_shift=1)
    y = conv(x)
    return y if coarser is None else y + upsample_nearest(coarser, 2, y)


def apply_upsampling_conv(
    conv: nn.Module, x: Tensor, finer: Tensor, regions: np.ndarray | None = None
) -> Tensor:
    """Return `finer` [B,C,H,W] plus the 2x2 blocks that the 1x1 `conv` computes, as channels [2,2,C]."""
    assert isinstance(conv, nn.Conv2d)
    _, channel_count, height, width = finer.shape
    if _supports_native_kernel(conv, x):
        assert x.shape[2:] == ((height + 1) // 2, (width + 1) // 2) and conv.out_channels == 4 * channel_count
        x, finer = to_channels_last(x), to_channels_last(finer.float())
        output = torch.empty_like(finer)
        _native.cpu.convolve(
            x, conv.weight, 1, None, None, 0.0, None, conv.bias, False, finer, 0, regions, output
        )
        return output
    # A pixel shuffle that moves contiguous runs of channels-last memory.
    blocks = conv(x).permute(0, 2, 3, 1).unflatten(3, (2, 2, channel_count))
    upsampled = blocks.transpose(2, 3).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
    return finer + upsampled[..., :height, :width]


def project_to_blocks(linear: nn.Linear, x: Tensor, regions: np.ndarray) -> Tensor:
    """Return `F.pixel_shuffle` by 2 of `linear` over the channels of `x`, with zeros outside `regions`.

    Only for inputs that pass `can_use_native_kernel`.
    """
    batch_size, _, height, width = x.shape
    weight = linear.weight.unflatten(0, (-1, 4)).transpose(0, 1).flatten(0, 1)[..., None, None]
    bias = linear.bias.view(-1, 4).T.flatten()
    output = x.new_zeros(batch_size, 2 * height, 2 * width, len(bias) // 4).permute(0, 3, 1, 2)
    _native.cpu.convolve(
        to_channels_last(x), weight, 1, None, None, 0.0, None, bias, False, None, 0, regions, output
    )
    return output


def upsample_nearest(x: Tensor, factor: int, like: Tensor) -> Tensor:
    """Upsample by `factor` and crop to the size of `like`. Resizing to it would shift maps of odd size."""
    return F.interpolate(x, scale_factor=factor)[..., : like.shape[-2], : like.shape[-1]]


def _is_cpu_inference(x: Tensor) -> bool:
    return x.is_cpu and not (torch.is_grad_enabled() or torch.compiler.is_compiling())


def can_use_native_kernel(x: Tensor, weight: Tensor) -> bool:
    """Return whether this call is eager float32 inference on a CPU."""
    return (
        _is_cpu_inference(x)
        and _native.INSTRUCTION_SET != "portable"  # that build has no fused multiply-add
        and x.dtype == weight.dtype == torch.float32
        and weight.is_cpu
        and not torch.is_autocast_enabled("cpu")
        and select_backend(x) != "reference"
        and can_bypass_dispatcher(x, weight)
    )


def _supports_native_kernel(conv: nn.Conv2d, x: Tensor) -> bool:
    weight, side = conv.weight, conv.kernel_size[0]
    return (
        can_use_native_kernel(x, weight)
        and (conv.kernel_size, conv.padding) in (((1, 1), (0, 0)), ((3, 3), (1, 1)))
        and (conv.dilation, conv.groups, conv.padding_mode) == ((1, 1), 1, "zeros")
        and conv.stride[0] == conv.stride[1] <= side
        and weight.numel() <= MAX_NATIVE_WEIGHT_COUNT
        and (x.ndim, x.shape[1]) == (4, weight.shape[1])
        and x.numel() >= MIN_NATIVE_PIXELS_PER_CHANNEL * weight.shape[0] * weight.shape[1]
    )


def _convolve_natively(
    conv: nn.Conv2d,
    x: Tensor,
    *,
    norm: nn.BatchNorm2d | None = None,
    addend: Tensor | None = None,
    addend_shift: int = 0,
    regions: np.ndarray | None = None,
) -> Tensor:
    """A ReLU follows `norm`. `addend` is upsampled by `1 << addend_shift`."""
    stride, layout = conv.stride[0], torch.channels_last
    height, width = ((side + stride - 1) // stride for side in x.shape[2:])
    output = torch.empty(x.shape[0], conv.out_channels, height, width, dtype=x.dtype, memory_format=layout)
    if addend is not None:
        addend = addend.float().contiguous(memory_format=layout)
        covered_size = [side << addend_shift for side in addend.shape[2:]]
        assert addend.shape[:2] == output.shape[:2] and covered_size[0] >= height and covered_size[1] >= width
    statistics, bias = (None, None, 0.0, None), conv.bias
    if norm:
        assert bias is None
        statistics, bias = (norm.running_mean, norm.running_var, norm.eps, norm.weight), norm.bias  # type: ignore[assignment]
    x = x.contiguous(memory_format=layout)
    _native.cpu.convolve(
        x, conv.weight, stride, *statistics, bias, bool(norm), addend, addend_shift, regions, output
    )
    return output
