import pytest
import torch
from torchvision.ops import sigmoid_focal_loss

from cpseg_fast import focal_loss


@pytest.mark.parametrize(
    ("shape", "goal"), [((1, 100, 3), None), ((8, 20_460, 1), None), ((4, 20_460, 80), 10)]
)
def test_focal_loss(run_benchmark, workloads, device, shape, goal):
    logits = (torch.randn(shape, device=device) - 4).requires_grad_()
    labels = torch.randint(shape[2], shape[:2], device=device).where(
        torch.rand_like(logits[..., 0]) < 0.01, -1
    )
    one_hot = (labels[..., None] == torch.arange(shape[2], device=device)).float()  # not timed

    run_benchmark(
        "focal_loss",
        " x ".join(f"{side:,}" for side in shape) + ", with backward",
        lambda: torch.autograd.grad(focal_loss(logits, labels), logits)[0],
        {
            "torchvision": lambda: torch.autograd.grad(
                sigmoid_focal_loss(logits, one_hot, reduction="sum"), logits
            )[0]
        },
        matches=lambda actual, expected: torch.allclose(actual, expected, atol=1e-5),
        goal=goal,
        min_bytes=3 * logits.nbytes,
    )
