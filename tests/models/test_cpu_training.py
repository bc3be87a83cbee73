import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import cpseg_fast
from cpseg_fast import _native
from cpseg_fast.models.cpu_convolution import DirectConv, WinogradConv, use_training_convolutions
from cpseg_fast.models.cpu_training import BatchNormRelu, apply_training_block

channel_counts, sides = st.integers(1, 90), st.integers(1, 23)


def assert_relative_error(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert (actual.double() - expected).norm() <= tolerance * expected.norm()


def make_block(channel_count=16, **options):
    conv = nn.Conv2d(channel_count, channel_count, 3, **{"padding": 1, "bias": False} | options)
    use_training_convolutions(conv)
    return conv, nn.BatchNorm2d(channel_count)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.tuples(st.integers(1, 3), channel_counts, sides, sides),
    channel_counts,
    st.sampled_from([None, None, (1, 1, 0), (1, 2, 0), (3, 1, 1), (3, 2, 1), (6, 4, 3), (7, 2, 3)]),
    st.booleans(),
)
@example((3, 64, 24, 24), 80, None, True)
@example((3, 32, 9, 11), 20, (1, 1, 0), True)
def test_convolutions_equal_float64(shape, out_channels, geometry, is_nhwc):
    """`geometry` is the side, stride and padding of `DirectConv`, or None for `WinogradConv`."""
    torch.manual_seed(0)
    side, stride, padding = geometry or (3, 1, 1)
    layout = torch.channels_last if is_nhwc else torch.contiguous_format
    x = torch.randn(shape).to(memory_format=layout).requires_grad_()
    weight = torch.randn(out_channels, shape[1], side, side).to(memory_format=layout).requires_grad_()
    leaves = x, weight, torch.randn(out_channels, requires_grad=True)
    out = DirectConv.apply(*leaves, stride, padding) if geometry else WinogradConv.apply(*leaves)
    expected_out = F.conv2d(*(leaf.double() for leaf in leaves), stride, padding)
    grad = torch.rand_like(out)
    actual = out, *torch.autograd.grad(out, leaves, grad)
    expected = expected_out, *torch.autograd.grad(expected_out, leaves, grad.double())
    for pair in zip(actual, expected, strict=True):
        assert_relative_error(*pair, 1e-5)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(channel_counts, sides, sides, st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
@example(24, 48, 48, torch.float32)
def test_batch_norm_relu_equals_float64_layers(channel_count, height, width, dtype):
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(channel_count, momentum=0.3)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    reference = copy.deepcopy(norm).double()
    x = (torch.randn(5, channel_count, height, width) + 20).to(dtype).requires_grad_()
    grad = torch.randn_like(x)

    out = BatchNormRelu.apply(x, norm.weight, norm.bias, norm)
    normalized = reference(x.double())
    expected_out = normalized * (out > 0)  # rounding decides the sign of values next to zero
    actual = out, *torch.autograd.grad(out, (x, *norm.parameters()), grad)
    expected = (
        normalized.relu(),
        *torch.autograd.grad(expected_out, (x, *reference.parameters()), grad.double()),
    )
    assert out.dtype == dtype
    for pair in zip(actual, expected, strict=True):
        assert_relative_error(*pair, 1e-4 if dtype == torch.float32 else 1e-2)
    for pair in zip(norm.buffers(), reference.buffers(), strict=True):
        assert_relative_error(pair[0], pair[1].double(), 1e-5)


def test_nan_reaches_output():
    x = torch.randn(2, 16, 8, 8)
    x[1, 3, 4, 4] = torch.nan
    assert apply_training_block(*make_block(), x).isnan().all()


@pytest.mark.parametrize(
    ("options", "function_name"),
    [
        ({}, "WinogradConvBackward"),
        ({"bias": True}, "WinogradConvBackward"),
        ({"stride": 2}, "DirectConvBackward"),
        ({"padding": 0}, "DirectConvBackward"),
        ({"stride": (1, 2)}, "ConvolutionBackward0"),
        ({"padding": "same"}, "ConvolutionBackward0"),
        ({"groups": 2}, "ConvolutionBackward0"),
        ({"dilation": 2}, "ConvolutionBackward0"),
        ({"padding_mode": "reflect"}, "ConvolutionBackward0"),
    ],
)
def test_block_equals_pytorch(options, function_name):
    (conv, norm), x = make_block(**options), torch.randn(max(2, torch.get_num_threads()), 16, 12, 12)
    out = apply_training_block(conv, norm, x)
    with torch.no_grad():
        torch.testing.assert_close(out, norm(conv(x)).relu(), atol=1e-4, rtol=1e-4)
    assert out.grad_fn.name() == "BatchNormReluBackward"
    if _native.INSTRUCTION_SET != "portable":
        assert out.grad_fn.next_functions[0][0].name() == function_name


def test_reference_backend_and_frozen_statistics_use_pytorch():
    (conv, norm), x = make_block(), torch.randn(2, 16, 12, 12)
    with cpseg_fast.use_backend("reference"):
        assert apply_training_block(conv, norm, x).grad_fn.name() == "ReluBackward0"
    assert apply_training_block(conv, norm.eval(), x).grad_fn.name() == "ReluBackward0"
    assert norm.num_batches_tracked == 1


def test_wrong_channel_count_raises():
    with pytest.raises(RuntimeError, match="channels"):
        apply_training_block(*make_block(), torch.randn(2, 17, 12, 12))
