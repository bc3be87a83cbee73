import torch
import torch.nn.functional as F
from torch import Tensor


def focal_loss(logits: Tensor, labels: Tensor, *, alpha: float = 0.25, gamma: float = 2.0) -> Tensor:
    """Reference implementation of `cpseg_fast.focal_loss`, without argument validation."""
    logits, labels = logits.to(torch.promote_types(logits.dtype, torch.float32)), labels[..., None].long()
    positive, ignored = labels == torch.arange(logits.shape[-1], device=labels.device), labels < -1
    error_logit = torch.where(positive, -logits, logits).masked_fill(ignored, 0)
    loss = (-gamma * F.softplus(-error_logit)).exp() * F.softplus(error_logit)
    if alpha >= 0:
        loss = torch.where(positive, alpha * loss, (1 - alpha) * loss)
    return loss.masked_fill(ignored, 0).sum()
