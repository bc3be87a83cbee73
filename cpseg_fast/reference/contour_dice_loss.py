from torch import Tensor

from cpseg_fast.reference.dice import dice_loss
from cpseg_fast.reference.soft_rasterize import soft_rasterize


def contour_dice_loss(
    contours: Tensor, boxes: Tensor, targets: Tensor, *, weight: Tensor | None = None, softness: float = 1.0
) -> Tensor:
    """Reference implementation of `cpseg_fast.contour_dice_loss`, without argument validation."""
    targets = targets if targets.is_floating_point() else targets != 0
    if weight is not None:  # The target of a skipped row may contain NaN.
        targets = targets.masked_fill(weight[:, None, None] == 0, 0)
    masks = soft_rasterize(contours, boxes, (targets.shape[1], targets.shape[2]), softness=softness)
    return dice_loss(masks, targets, weight)
