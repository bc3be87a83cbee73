import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import polar_iou_loss, reference, use_backend
from tests.assertions import assert_traceable, parametrize_kernel_backends
from tests.generators import make_strided


def make_inputs(rows, rays=36, device="cpu"):
    pred, target = (torch.rand(2, rows, rays) * 100 + 1).to(device)
    return pred.clone().requires_grad_(), target, torch.rand(rows).to(device)


def compute_value_and_grad(function, pred, *arguments, **options):
    loss = function(pred, *arguments, **options)
    upstream = torch.linspace(0.5, 2, loss.numel()).view_as(loss).to(loss)
    return loss.detach().cpu(), torch.autograd.grad(loss, pred, upstream)[0].cpu()


def assert_matches_float64(pred, target, weight, **options):
    loss, grad = compute_value_and_grad(polar_iou_loss, pred, target, weight, **options)
    expected, expected_grad = compute_value_and_grad(
        reference.polar_iou_loss, pred.double(), target, weight, **options
    )
    assert loss.dtype == torch.float32 and grad.dtype == pred.dtype
    torch.testing.assert_close(loss, expected.float(), rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(
        grad, expected_grad.to(grad.dtype), rtol=8 * torch.finfo(grad.dtype).eps, atol=1e-7
    )


def test_known_values(backend, device):
    pred = torch.tensor([[1.0, 4, 2, 3]], device=device, requires_grad=True)
    loss = polar_iou_loss(
        pred, torch.tensor([[2.0, 2, 2, 2]], device=device), torch.tensor([3.0], device=device)
    )
    loss.backward()
    assert loss.item() == pytest.approx(3 * math.log(11 / 7))
    assert pred.grad[0].tolist() == pytest.approx([-3 / 7, 3 / 11, (3 / 11 - 3 / 7) / 2, 3 / 11])


def test_reference_passes_gradcheck():
    pred, target, weight = (tensor.detach().double() for tensor in make_inputs(3, 5))
    with use_backend("reference"):
        assert torch.autograd.gradcheck(lambda x: polar_iou_loss(x, target, weight), pred.requires_grad_())


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize(("rows", "rays"), [(1, 4), (700, 36), (33, 360), (5, 1100)])
def test_matches_float64(backend, device, rows, rays, reduction):
    assert_matches_float64(*make_inputs(rows, rays, device), reduction=reduction)


@given(st.integers(1, 40), st.integers(1, 70), st.booleans())
@settings(max_examples=15)
def test_matches_float64_at_any_shape(backend, device, rows, rays, weighted):
    pred, target, weight = make_inputs(rows, rays, device)
    assert_matches_float64(pred, target, weight if weighted else None)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("half_target", [False, True])
def test_half_precision_with_long_rays(backend, device, dtype, half_target):
    pred, target, weight = make_inputs(20, device=device)
    pred, target = (pred + 2000).to(dtype), (target + 2000).to(dtype if half_target else torch.float32)
    assert_matches_float64(pred, target, weight * 1000)


def test_autocast_returns_float32(backend, device):
    layer = torch.nn.Linear(4, 36, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        loss = polar_iou_loss(layer(torch.rand(6, 4, device=device)).abs(), torch.ones(6, 36, device=device))
    loss.backward()
    assert loss.dtype == torch.float32 and layer.weight.grad.isfinite().all() and layer.weight.grad.any()


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("factor", [2.5, 7, 0])
def test_avg_factor(backend, device, factor, as_tensor):
    pred, target, weight = make_inputs(9, device=device)
    total, total_grad = compute_value_and_grad(polar_iou_loss, pred, target, weight, reduction="sum")
    avg_factor = torch.tensor(factor, device=device) if as_tensor else factor
    actual = compute_value_and_grad(polar_iou_loss, pred, target, weight, avg_factor=avg_factor)
    scale = 1 / factor if factor else 0
    torch.testing.assert_close(actual, (total * scale, total_grad * scale))


def test_zero_weight_row_ignores_non_finite_values(backend, device):
    pred, target, weight = make_inputs(4, device=device)
    pred.data[0], pred.data[1], target[2], weight[:3] = math.nan, math.inf, math.nan, 0
    loss, grad = compute_value_and_grad(polar_iou_loss, pred, target, weight, reduction="none")
    assert not loss[:3].any() and not grad[:3].any() and loss[3] > 0


def test_nan_propagates_from_weighted_row(backend, device):
    pred, target, _ = make_inputs(3, device=device)
    pred.data[0, 5], target[1, 35] = math.nan, math.nan
    assert polar_iou_loss(pred, target, reduction="none").isnan().tolist() == [True, True, False]


def test_zero_distances_are_finite(backend, device):
    pred = torch.tensor([[0.0] * 4, [0.0] * 4, [1.0] * 4], device=device, requires_grad=True)
    target = torch.tensor([[0.0] * 4, [1.0] * 4, [0.0] * 4], device=device)
    loss, grad = compute_value_and_grad(polar_iou_loss, pred, target, reduction="none")
    assert loss.tolist() == pytest.approx([0, math.log(4e6), math.log(4e6)])
    assert grad[:, 0].tolist() == [0, 0, 0.5]


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_no_rows(backend, device, reduction):
    loss, grad = compute_value_and_grad(polar_iou_loss, *make_inputs(0, device=device), reduction=reduction)
    assert loss.shape == ((0,) if reduction == "none" else ()) and loss.sum() == 0 and grad.shape == (0, 36)


def test_any_strides_and_expanded_gradient(backend, device):
    pred, target, weight = make_inputs(10, device=device)
    losses = polar_iou_loss(make_strided(pred), make_strided(target), make_strided(weight), reduction="none")
    expected = polar_iou_loss(pred, target, weight, reduction="sum")
    torch.testing.assert_close(losses.sum(), expected)
    torch.testing.assert_close(torch.autograd.grad(losses.sum(), pred), torch.autograd.grad(expected, pred))


def test_result_is_independent_of_thread_count(two_threads):
    arguments = make_inputs(5000)
    parallel = compute_value_and_grad(polar_iou_loss, *arguments)
    torch.set_num_threads(1)
    torch.testing.assert_close(compute_value_and_grad(polar_iou_loss, *arguments), parallel, rtol=0, atol=0)


@parametrize_kernel_backends
def test_opcheck_and_compile(backend, device):
    def compute_both_variants(pred, target, weight):
        return polar_iou_loss(pred, target, weight, avg_factor=weight.sum()) + polar_iou_loss(pred, target)

    assert_traceable(compute_both_variants, *make_inputs(5, 8, device))


@pytest.mark.parametrize(
    ("overrides", "error_type"),
    [
        ({"pred": torch.ones(36)}, ValueError),
        ({"pred": torch.ones(3, 36, dtype=torch.long)}, TypeError),
        ({"pred": torch.ones(3, 36, dtype=torch.float64)}, TypeError),
        ({"target": torch.ones(3, 35)}, ValueError),
        ({"target": torch.ones(3, 36, device="meta")}, ValueError),
        ({"target": torch.ones(3, 36, requires_grad=True)}, ValueError),
        ({"weight": torch.ones(3, 1)}, ValueError),
        ({"weight": torch.ones(3, requires_grad=True)}, ValueError),
        ({"reduction": "average"}, ValueError),
        ({"avg_factor": torch.ones(3)}, ValueError),
        ({"avg_factor": torch.ones((), requires_grad=True)}, ValueError),
        ({"avg_factor": "3"}, TypeError),
        ({"avg_factor": 3, "reduction": "sum"}, ValueError),
    ],
)
def test_invalid_arguments_raise(overrides, error_type):
    with pytest.raises(error_type, match=next(iter(overrides))):
        polar_iou_loss(**{"pred": torch.ones(3, 36), "target": torch.ones(3, 36)} | overrides)
