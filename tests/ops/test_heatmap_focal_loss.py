import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import heatmap_focal_loss, use_backend
from tests.assertions import assert_traceable, parametrize_kernel_backends
from tests.generators import make_strided


def make_inputs(*shape, device="cpu"):
    return (torch.randn(shape) * 4).to(device), (torch.rand(shape) * 2 - 0.7).clamp(0, 1).to(device)


def compute_cornernet_loss(logits, targets):
    """Equation 1 of CornerNet."""
    p, q = logits.sigmoid(), (-logits).sigmoid()
    return -torch.where(targets == 1, q**2 * p.log(), (1 - targets) ** 4 * p**2 * q.log()).sum()


def compute_value_and_grad(function, logits, targets):
    logits = logits.detach().requires_grad_()
    loss = function(logits, targets)
    return loss.detach().cpu(), torch.autograd.grad(loss * 0.75, logits)[0].cpu()


def assert_matches_float64(logits, targets):
    loss, grad = compute_value_and_grad(heatmap_focal_loss, logits, targets)
    expected, expected_grad = compute_value_and_grad(
        compute_cornernet_loss, logits.double(), targets.double()
    )
    assert loss.dtype == torch.float32 and grad.dtype == logits.dtype
    torch.testing.assert_close(loss, expected.float(), rtol=1e-5, atol=1e-12)
    torch.testing.assert_close(
        grad.double(), expected_grad, rtol=max(torch.finfo(grad.dtype).eps, 1e-5), atol=1e-7
    )


def test_known_values(backend, device):
    logits, targets = torch.tensor([[math.log(3)] * 3, [1, 0.5, 0]], device=device)  # p = 3/4
    expected = math.log(4 / 3) / 16 + (1 / 16 + 1) * 9 / 16 * math.log(4)
    assert heatmap_focal_loss(logits, targets).item() == pytest.approx(expected)


@given(st.lists(st.integers(0, 40), max_size=3))
@settings(max_examples=20)
def test_matches_published_formula_at_any_shape(backend, device, shape):
    torch.manual_seed(0)
    assert_matches_float64(*make_inputs(*shape, device=device))


def test_small_background_loss_is_accurate(backend, device):
    assert_matches_float64(torch.linspace(-12, -8, 1000, device=device), torch.zeros(1000, device=device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_accumulates_in_float32(backend, device, dtype):
    logits, targets = make_inputs(400, 401, device=device)  # the sum overflows float16
    assert_matches_float64(logits.to(dtype), targets)
    with torch.autocast(device.type, dtype):
        assert_matches_float64(logits[:9].to(dtype), targets[:9].to(dtype))


def test_any_strides(backend, device):
    logits, targets = make_inputs(3, 5, 7, device=device)
    assert_matches_float64(make_strided(logits), targets[:1].expand(3, 5, 7))


def test_saturated_misclassifications_have_gradient(backend, device):
    logits, targets = torch.tensor([[-1e4, 1e4, 1e4, -1e4], [1, 0, 1, 0]], device=device)
    loss, grad = compute_value_and_grad(heatmap_focal_loss, logits, targets)
    assert loss == 2e4 and grad.tolist() == [-0.75, 0.75, 0, 0]


def test_negative_target_ignores_non_finite_logit(backend, device):
    logits = torch.tensor([torch.nan, torch.inf, 3], device=device)
    loss, grad = compute_value_and_grad(heatmap_focal_loss, logits, torch.full_like(logits, -1))
    assert loss == 0 and grad.tolist() == [0, 0, 0]
    assert heatmap_focal_loss(logits, torch.tensor([0.0, -1, -1], device=device)).isnan()


def test_reference_passes_gradcheck():
    logits, targets = (tensor.double() for tensor in make_inputs(20))
    with use_backend("reference"):
        assert torch.autograd.gradcheck(lambda x: heatmap_focal_loss(x, targets), logits.requires_grad_())


def test_result_is_independent_of_thread_count(two_threads):
    logits, targets = make_inputs(300_000)
    expected = heatmap_focal_loss(logits, targets)
    torch.set_num_threads(1)
    assert heatmap_focal_loss(logits, targets) == expected


@parametrize_kernel_backends
@pytest.mark.quick_interpreted_cases(0)
def test_opcheck_and_compile(backend, device):
    logits, targets = make_inputs(3, 5, device=device)
    assert_traceable(heatmap_focal_loss, logits.requires_grad_(), targets)


@pytest.mark.parametrize(
    ("name", "value", "error_type"),
    [
        ("logits", [0.0] * 3, TypeError),
        ("logits", torch.zeros(3, dtype=torch.float64), TypeError),
        ("targets", torch.zeros(1, 3), ValueError),
        ("targets", torch.zeros(3, dtype=torch.int64), TypeError),
        ("targets", torch.zeros(3, requires_grad=True), ValueError),
    ],
)
def test_invalid_arguments_raise(name, value, error_type):
    with pytest.raises(error_type, match=name):
        heatmap_focal_loss(**{"logits": torch.zeros(3), "targets": torch.zeros(3)} | {name: value})
