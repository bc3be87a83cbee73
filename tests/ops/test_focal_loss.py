import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import focal_loss, use_backend
from tests.assertions import assert_traceable, parametrize_kernel_backends
from tests.generators import make_strided

sigmoid_focal_loss = pytest.importorskip("torchvision.ops").sigmoid_focal_loss


def make_inputs(*shape, device="cpu"):
    return (torch.randn(shape) * 4).to(device), torch.randint(-2, shape[-1], shape[:-1]).to(device)


def compute_value_and_grad(function, logits, labels, **options):
    logits = logits.detach().requires_grad_()
    loss = function(logits, labels, **options)
    return loss.detach().cpu(), torch.autograd.grad(loss * 0.75, logits)[0].cpu()


def compute_torchvision_loss(logits, labels, **options):
    one_hot = labels[..., None] == torch.arange(logits.shape[-1], device=labels.device)
    return (sigmoid_focal_loss(logits, one_hot.double(), **options).sum(-1) * (labels != -2)).sum()


def assert_matches_torchvision(logits, labels, **options):
    loss, grad = compute_value_and_grad(focal_loss, logits, labels, **options)
    expected, expected_grad = compute_value_and_grad(
        compute_torchvision_loss, logits.double(), labels, **options
    )
    assert loss.dtype == torch.float32 and grad.dtype == logits.dtype
    torch.testing.assert_close(loss, expected.float(), rtol=1e-5, atol=1e-12)
    rtol = max(torch.finfo(grad.dtype).eps, 1e-5)
    torch.testing.assert_close(grad.double(), expected_grad, rtol=rtol, atol=1e-7)


def test_known_values(backend, device):
    logits = torch.full((3, 2), math.log(3), device=device)  # p = 3/4
    positive_loss, negative_loss = 0.25 * math.log(4 / 3) / 16, 0.75 * 9 / 16 * math.log(4)
    loss = focal_loss(logits, torch.tensor([1, -1, -2], device=device))
    assert loss.item() == pytest.approx(positive_loss + 3 * negative_loss)


@given(
    st.lists(st.integers(0, 30), max_size=2),
    st.sampled_from([1, 3, 16, 80]),
    st.sampled_from([-1, 0, 0.25, 1]),
    st.sampled_from([0, 0.5, 2, 3]),
)
@settings(max_examples=30)
def test_matches_torchvision(backend, device, rows, classes, alpha, gamma):
    torch.manual_seed(0)
    assert_matches_torchvision(*make_inputs(*rows, classes, device=device), alpha=alpha, gamma=gamma)


@pytest.mark.parametrize("shape", [(40_000, 1), (700, 61), (7, 20_000)])
def test_rows_cross_block_boundaries(backend, device, shape):
    logits, labels = make_inputs(*shape, device=device)
    labels[1::3] = -2
    assert_matches_torchvision(logits, labels)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_accumulates_in_float32(backend, device, dtype):
    logits, labels = make_inputs(1000, 101, device=device)  # the sum overflows float16
    with torch.autocast(device.type, dtype):
        assert_matches_torchvision(logits.to(dtype), labels)


def test_any_strides_and_integer_dtypes(backend, device):
    logits, labels = make_inputs(3, 5, 7, device=device)
    assert_matches_torchvision(make_strided(logits), make_strided(labels.to(torch.int8)))


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_extreme_logits_stay_finite(backend, device, gamma):
    logits, labels = torch.tensor([[-1e4, 1e4], [1e4, -1e4]], device=device), torch.zeros(2).long().to(device)
    loss, grad = compute_value_and_grad(focal_loss, logits, labels, gamma=gamma)
    assert loss == 1e4
    torch.testing.assert_close(grad, torch.tensor([[-0.25, 0.75], [0, 0]]) * 0.75)


def test_ignored_row_may_be_non_finite(backend, device):
    logits, labels = torch.tensor([[torch.nan, torch.inf]], device=device), torch.tensor([-2], device=device)
    loss, grad = compute_value_and_grad(focal_loss, logits, labels)
    assert loss == 0 and not grad.any()
    assert focal_loss(logits, labels + 1).isnan()


def test_reference_passes_gradcheck():
    logits, labels = make_inputs(5, 4)
    with use_backend("reference"):
        assert torch.autograd.gradcheck(lambda x: focal_loss(x, labels), logits.double().requires_grad_())


def test_result_is_independent_of_thread_count(two_threads):
    logits, labels = make_inputs(4000, 80)
    expected = focal_loss(logits, labels)
    torch.set_num_threads(1)
    assert focal_loss(logits, labels) == expected


@parametrize_kernel_backends
@pytest.mark.quick_interpreted_cases(0)
def test_opcheck_and_compile(backend, device):
    logits, labels = make_inputs(2, 3, 5, device=device)
    assert_traceable(focal_loss, logits.requires_grad_(), labels)


@pytest.mark.parametrize(
    ("name", "value", "error_type"),
    [
        ("logits", [0.0] * 3, TypeError),
        ("logits", torch.zeros(()), ValueError),
        ("logits", torch.zeros(2, 3, dtype=torch.float64), TypeError),
        ("labels", torch.zeros(2), TypeError),
        ("labels", torch.zeros(2, 3).long(), ValueError),
        ("labels", torch.tensor([0, 3]), ValueError),
        ("labels", torch.tensor([0, -3]), ValueError),
        ("alpha", 1.5, ValueError),
        ("gamma", -1, ValueError),
    ],
)
def test_invalid_arguments_raise(name, value, error_type):
    with pytest.raises(error_type, match=name):
        focal_loss(**{"logits": torch.zeros(2, 3), "labels": torch.zeros(2).long()} | {name: value})
