from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cpseg_fast import _native, use_backend
from cpseg_fast.models import folding

CHANNEL_COUNTS = (1, 3, 8, 16, 19, 32, 48, 70)


def make_block(in_channels, out_channels, stride=1):
    conv = nn.Conv2d(in_channels, out_channels, 3, stride=stride, padding=1, bias=False)
    return folding.ConvBlock(conv, nn.BatchNorm2d(out_channels), nn.ReLU()).eval()


def randomize_norm(norm):
    for tensor in (norm.weight, norm.bias, norm.running_mean):
        tensor.uniform_(-1, 1)
    norm.running_var.uniform_(0.2, 1)


@pytest.mark.parametrize("backend_name", ["cpu", "reference"])
def test_folded_block_equals_its_layers_after_weights_change(backend_name):
    block, x = make_block(3, 4, stride=2), torch.randn(2, 3, 9, 9)
    with (
        use_backend(backend_name),
        mock.patch.object(_native.cpu, "convolve", wraps=_native.cpu.convolve) as convolve,
        mock.patch.object(folding, "fuse_conv_bn_weights", wraps=folding.fuse_conv_bn_weights) as fuse,
    ):
        for _ in range(2):
            with torch.no_grad():
                block[0].weight.uniform_(-1, 1)
                randomize_norm(block[1])
                torch.testing.assert_close(block(x), nn.Sequential(*block)(x))
        assert block(x).requires_grad
    is_native = backend_name == "cpu" and _native.INSTRUCTION_SET != "portable"
    assert (convolve.call_count, fuse.call_count) == ((2, 0) if is_native else (0, 2))


@torch.no_grad()
@pytest.mark.parametrize("seed", range(40))
def test_native_convolution_matches_float64(seed):
    rng = np.random.default_rng(seed)
    in_channels, out_channels = rng.choice(CHANNEL_COUNTS, 2).tolist()
    batch_size, height, width = rng.integers(1, [4, 30, 110]).tolist()
    layout = (torch.channels_last, torch.contiguous_format)[seed % 2]
    x = torch.randn(batch_size, in_channels, height, width).contiguous(memory_format=layout)

    for stride in (1, 2):
        block = make_block(in_channels, out_channels, stride).to(memory_format=layout)
        randomize_norm(block[1])
        expected = nn.Sequential(*block).double()(x.double()).float()
        addend = torch.randn_like(expected)
        actual = folding._convolve_natively(block.float()[0], x, norm=block[1], addend=addend)
        torch.testing.assert_close(actual, expected + addend, atol=2e-5, rtol=1e-5)

    conv = nn.Conv2d(in_channels, out_channels, 1)
    coarser = torch.randn(batch_size, out_channels, (height + 1) // 2, (width + 1) // 2)
    expected = conv(x) + F.interpolate(coarser, scale_factor=2)[..., :height, :width]
    actual = folding._convolve_natively(conv, x, addend=coarser, addend_shift=1)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


@torch.no_grad()
@pytest.mark.parametrize("stride", [1, 2])
def test_nan_propagates_within_its_image_only(stride):
    block, x = make_block(8, 8, stride), torch.randn(2, 8, 9, 9)
    x[0, 3, 8, 8] = torch.nan
    output = block(x)
    assert output[0, :, -1, -1].isnan().all()
    torch.testing.assert_close(output[1:], block(x[1:]))  # without the kernel, rounding depends on the batch


@torch.no_grad()
@pytest.mark.parametrize("seed", range(20))
def test_upsampling_convolution_matches_transposed_convolution(seed):
    rng = np.random.default_rng(seed)
    in_channels, out_channels = rng.choice(CHANNEL_COUNTS, 2).tolist()
    height, width = rng.integers(30, 60, 2).tolist()
    conv, finer = nn.Conv2d(in_channels, 4 * out_channels, 1), torch.randn(2, out_channels, height, width)
    x = torch.randn(2, in_channels, (height + 1) // 2, (width + 1) // 2)
    weight = conv.weight.view(2, 2, out_channels, in_channels).permute(3, 2, 0, 1)
    bias = conv.bias.view(2, 2, out_channels).permute(2, 0, 1).repeat(1, *x.shape[2:])
    expected = finer + (F.conv_transpose2d(x, weight, stride=2) + bias)[..., :height, :width]
    torch.testing.assert_close(folding.apply_upsampling_conv(conv, x, finer), expected, atol=1e-5, rtol=1e-5)
