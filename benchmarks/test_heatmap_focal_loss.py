import pytest
import torch

from cpseg_fast import heatmap_focal_loss


def compute_eager_loss(logits, targets):
    """Take one logarithm per cell, of the probability of the target class."""
    positive = targets == 1
    p_target = torch.where(positive, logits, -logits).sigmoid_()
    weight = (1 - targets).square_().square_().masked_fill_(positive, 1)
    return -(weight * (1 - p_target).square() * p_target.log()).sum()


def make_heatmaps(classes, device):
    logits = (torch.randn(1, 5, classes, 128, 128, device=device) - 3).requires_grad_()
    return logits, (torch.rand_like(logits) * 101 - 99).clamp(0, 1)


@pytest.mark.parametrize("classes", [1, 8, 80])
def test_heatmap_focal_loss(run_benchmark, workloads, device, classes):
    logits, targets = make_heatmaps(classes, device)

    def make_gradient_function(loss):
        return lambda: torch.autograd.grad(loss(logits, targets), logits)[0]

    run_benchmark(
        "heatmap_focal_loss",
        f"5 x {classes} x 128x128, with backward",
        make_gradient_function(heatmap_focal_loss),
        {"eager PyTorch": make_gradient_function(compute_eager_loss)},
        matches=lambda actual, expected: torch.allclose(actual, expected, atol=1e-4),
        min_bytes=5 * logits.nbytes,
        reference=classes < 80 or device != "cpu",
        compile=classes == 80,
    )
