import torch
import torch.nn.functional as F
from torch import Tensor


def prototype_mask_loss(
    prototypes: Tensor,
    coefficients: Tensor,
    boxes: Tensor,
    image_index: Tensor,
    targets: Tensor,
    target_index: Tensor,
) -> Tensor:
    """Reference implementation of `cpseg_fast.prototype_mask_loss`, without argument validation."""
    dtype = torch.float64 if torch.float64 in (prototypes.dtype, coefficients.dtype) else torch.float32
    prototypes, coefficients = prototypes.to(dtype), coefficients.to(dtype)
    image_index, target_index = image_index.long(), target_index.long()
    center_y, center_x = (torch.arange(side, device=boxes.device) + 0.5 for side in prototypes.shape[2:])
    x0, y0, x1, y1 = boxes.to(torch.promote_types(boxes.dtype, torch.float32)).T[:, :, None]
    in_rows, in_columns = (center_y >= y0) & (center_y < y1), (center_x >= x0) & (center_x < x1)
    in_box = in_rows[:, :, None] & in_columns[:, None, :]
    if targets.dtype == torch.bool:
        is_foreground = targets[target_index]
    else:
        is_foreground = targets[image_index] == target_index[:, None, None]

    # Only the cells inside a box are gathered, so that non-finite values elsewhere reach no gradient.
    cells = prototypes.permute(0, 2, 3, 1).unbind()
    losses = [coefficients.sum(1)[:0] + prototypes[:0].sum()]  # Keeps an empty result differentiable.
    for row, image, mask, target in zip(
        coefficients, image_index.tolist(), in_box, is_foreground, strict=True
    ):
        logits = (cells[image][mask] * row).sum(1)
        losses.append(-F.logsigmoid(torch.where(target[mask], logits, -logits)).sum(0, keepdim=True))
    return torch.cat(losses) + 0.0  # Replaces -0.0.
