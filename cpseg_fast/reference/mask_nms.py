import torch
from torch import Tensor

from cpseg_fast.reference.mask_iou import mask_iou
from cpseg_fast.structures import RLE


def mask_nms(
    masks: RLE, scores: Tensor, labels: Tensor | None = None, *, iou_threshold: float = 0.5
) -> Tensor:
    """Reference implementation of `cpseg_fast.mask_nms`, without argument validation."""
    suppresses = mask_iou(masks, masks) > iou_threshold
    if labels is not None:
        suppresses &= labels[:, None] == labels
    kept: list[int] = []
    for n in scores.argsort(descending=True, stable=True).tolist():
        if not suppresses[n, kept].any():
            kept.append(n)
    return torch.tensor(kept, dtype=torch.int64, device=scores.device)
