import torch
from torch import Tensor


def polar_iou_loss(
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    avg_factor: float | Tensor | None = None,
) -> Tensor:
    """Reference implementation of `cpseg_fast.polar_iou_loss`, without argument validation."""
    dtype = torch.float64 if torch.float64 in (pred.dtype, target.dtype) else torch.float32
    pred, target = pred.to(dtype), target.to(dtype)
    weight = pred.new_ones(len(pred)) if weight is None else weight.to(dtype)
    divisor = (len(pred) if avg_factor is None else avg_factor) if reduction == "mean" else 1
    divisor = (pred.new_zeros(()) + divisor).to(dtype)

    # Skipped rows are replaced by ones, because 0 * NaN would corrupt the gradient.
    is_active = ((weight != 0) & (divisor != 0))[:, None]
    pred, target = pred.where(is_active, 1), target.where(is_active, 1)
    max_sum, min_sum = torch.maximum(pred, target).sum(1), torch.minimum(pred, target).sum(1)
    loss = weight * (max_sum.clamp(min=1e-6) / min_sum.clamp(min=1e-6)).log()
    return loss if reduction == "none" else loss.sum() / divisor.where(divisor != 0, 1)
