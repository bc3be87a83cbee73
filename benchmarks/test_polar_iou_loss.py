import pytest
import torch

from cpseg_fast import polar_iou_loss


def compute_eager_loss(pred, target, weight):
    return (weight * (torch.maximum(pred, target).sum(1) / torch.minimum(pred, target).sum(1)).log()).mean()


@pytest.mark.parametrize(("rows", "goal"), [(16, None), (1024, 3), (65_536, 10), (655_360, None)])
def test_polar_iou_loss(run_benchmark, workloads, device, rows, goal):
    pred = (torch.rand(rows, 36, device=device) * 100 + 1).requires_grad_()
    target, weight = torch.rand(rows, 36, device=device) * 100 + 1, torch.rand(rows, device=device)

    def make_gradient_function(loss):
        return lambda: torch.autograd.grad(loss(pred, target, weight), pred)[0]

    run_benchmark(
        "polar_iou_loss",
        f"{rows:,} rows, with backward",
        make_gradient_function(polar_iou_loss),
        {"eager PyTorch": make_gradient_function(compute_eager_loss)},
        matches=lambda actual, expected: torch.allclose(actual * rows, expected * rows, atol=1e-8),
        goal=goal,
        min_bytes=5 * pred.nbytes,
    )
