"""Eager calls bypass the dispatcher. Traced and intercepted calls must reach it, with the same results."""

from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import cpseg_fast
from cpseg_fast import polar_iou_loss, rasterize, rasterize_rle
from cpseg_fast._dispatch.eager import is_eager


@pytest.fixture
def rays():
    return (torch.rand(5, 8) + 1).requires_grad_(), torch.rand(5, 8) + 1


def compute_expected_loss(pred, target):
    return (torch.maximum(pred, target).sum(-1) / torch.minimum(pred, target).sum(-1)).log().mean(-1)


@pytest.mark.parametrize(
    "context", [torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_plain_tensors_are_eager(context):
    with context():
        assert is_eager(torch.ones(2), torch.nn.Parameter(torch.ones(2)), None, 1.0, "cpu")


def test_lazily_negated_tensor(rays):
    pred, target = rays
    negated = torch._neg_view(-target)
    torch.testing.assert_close(polar_iou_loss(pred, negated), compute_expected_loss(pred, target))


def test_lazily_negated_contours():
    contours = torch.rand(3, 6, 2) * 40
    negated, masks = torch._neg_view(-contours), rasterize(contours, (40, 40))
    assert torch.equal(rasterize(negated, (40, 40)), masks)
    assert torch.equal(rasterize_rle(negated, (40, 40)).decode(), masks)


def test_zero_tensor_gradient_without_storage(rays):
    (grad,) = torch.autograd.grad(polar_iou_loss(*rays).sgn(), rays[0])
    assert not grad.any()


def test_vmap():
    pred, target = torch.rand(2, 3, 5, 8) + 1
    torch.testing.assert_close(torch.vmap(polar_iou_loss)(pred, target), compute_expected_loss(pred, target))


def test_batched_gradients(rays):
    losses = polar_iou_loss(*rays, reduction="none")
    (jacobian,) = torch.autograd.grad(losses, rays[0], torch.eye(5), is_grads_batched=True)
    torch.testing.assert_close(jacobian.mean(0), *torch.autograd.grad(compute_expected_loss(*rays), rays[0]))


def test_checkpointing(rays):
    losses = checkpoint(polar_iou_loss, *rays, use_reentrant=False), compute_expected_loss(*rays)
    torch.testing.assert_close(*(torch.autograd.grad(loss, rays[0]) for loss in losses))


def test_trace_records_op_instead_of_constant():
    def rasterize_contours(contours):
        return rasterize(contours, (40, 40))

    first, second = torch.rand(2, 3, 6, 2) * 40
    assert torch.equal(make_fx(rasterize_contours)(first)(second), rasterize_contours(second))


def test_function_mode_intercepts_op(rays):
    class FunctionRecorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            function_names.append(str(function))
            return function(*args, **(kwargs or {}))

    function_names = []
    with FunctionRecorder():
        polar_iou_loss(*rays)
    assert "cpseg_fast.polar_iou_loss.default" in function_names


def test_profiler_records_forward_and_backward(rays):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        polar_iou_loss(*rays).backward()
    names = {event.name for event in profile.events()}
    assert {"cpseg_fast::polar_iou_loss", "cpseg_fast::polar_iou_loss_backward"} <= names


def test_fake_tensor_mode_infers_shape():
    with FakeTensorMode():
        assert rasterize(torch.rand(7, 11, 2), (40, 30)).shape == (7, 40, 30)


def test_torch_func_transforms_match_reference():
    pred, target = torch.rand(2, 3, 2, 8) + 0.5
    compute_loss = partial(cpseg_fast.polar_iou_loss, target=target[0], reduction="none")
    per_sample_gradient = torch.func.vmap(torch.func.grad(lambda x: compute_loss(x).sum()))

    def apply_transforms():
        return (
            per_sample_gradient(pred),
            torch.func.vmap(compute_loss)(pred),
            torch.func.jacrev(compute_loss)(pred[0]),
        )

    with cpseg_fast.use_backend("reference"):
        expected = apply_transforms()
    torch.testing.assert_close(apply_transforms(), expected)


@pytest.mark.parametrize(
    "transform", [torch.func.jacfwd, torch.func.hessian, lambda f: torch.func.jacrev(torch.func.grad(f))]
)
def test_unsupported_derivatives_raise_under_torch_func(transform):
    pred, target = torch.rand(2, 2, 4) + 0.5
    with pytest.raises(RuntimeError, match=r"polar_iou_loss\w* has no (forward-mode|second) derivative"):
        transform(lambda x: cpseg_fast.polar_iou_loss(x, target))(pred)
