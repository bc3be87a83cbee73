from torch import Tensor


def dice_loss(probabilities: Tensor, targets: Tensor, weight: Tensor | None) -> Tensor:
    """Return the weighted dice loss [N] of N probability masks."""
    p, t = probabilities.flatten(1), targets.flatten(1).to(probabilities.dtype)
    loss = 1 - 2 * (p * t).sum(1) / (p.square().sum(1) + t.square().sum(1) + 1e-5)
    return loss if weight is None else weight.to(p.dtype) * loss
