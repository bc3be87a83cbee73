import torch
import torch.nn.functional as F
from torch import Tensor


def heatmap_focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Reference implementation of `cpseg_fast.heatmap_focal_loss`, without argument validation."""
    dtype = torch.promote_types(logits.dtype, torch.float32)
    logits, targets = logits.to(dtype), targets.to(dtype)
    positive, ignored = targets >= 1, targets < 0
    error_logit = torch.where(positive, -logits, logits).masked_fill(ignored, 0)
    weight = ((1 - targets) ** 4).masked_fill(positive, 1).masked_fill(ignored, 0)
    return (weight * error_logit.sigmoid() ** 2 * F.softplus(error_logit)).sum()
