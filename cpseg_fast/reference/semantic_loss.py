import torch
import torch.nn.functional as F
from torch import Tensor


def semantic_loss(
    logits: Tensor,
    targets: Tensor,
    boxes: Tensor | None = None,
    labels: Tensor | None = None,
    image_index: Tensor | None = None,
    *,
    stride: float = 4,
) -> tuple[Tensor, Tensor]:
    """Reference implementation of `cpseg_fast.semantic_loss`, without argument validation."""
    logits, included = logits.to(torch.promote_types(logits.dtype, torch.float32)), targets >= 0
    if boxes is not None and labels is not None and image_index is not None:
        x0, y0, x1, y1 = (boxes.detach().float() / stride)[:, :, None, None].unbind(1)
        y, x = (torch.arange(side, device=logits.device) + 0.5 for side in logits.shape[2:])
        in_box = ((y0 <= y[:, None]) & (y[:, None] < y1)) & ((x0 <= x) & (x < x1))  # [M,h,w]
        included &= torch.zeros_like(included).index_put_((image_index.long(), labels.long()), in_box, True)
    error_logit = torch.where(targets > 0, -logits, logits).where(included, 0)
    return (F.softplus(error_logit) * included).sum(), included.sum().float()
