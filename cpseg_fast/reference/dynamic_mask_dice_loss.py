import torch
import torch.nn.functional as F
from torch import Tensor

from cpseg_fast.reference.dice import dice_loss
from cpseg_fast.reference.dynamic_mask_head import dynamic_mask_head


def dynamic_mask_dice_loss(
    features: Tensor,
    params: Tensor,
    locations: Tensor,
    scales: Tensor,
    image_index: Tensor,
    targets: Tensor,
    target_index: Tensor,
    *,
    weight: Tensor | None = None,
    stride: int = 8,
    upsample: int = 2,
) -> Tensor:
    """Reference implementation of `cpseg_fast.dynamic_mask_dice_loss`, without argument validation."""
    dtype = torch.float64 if torch.float64 in (features.dtype, params.dtype) else torch.float32
    params = params.to(dtype)
    if weight is not None:
        # Skipped rows use zero parameters, features and targets, because 0 * NaN would corrupt the gradient.
        is_active = weight != 0
        params, locations = params.where(is_active[:, None], 0), locations.where(is_active[:, None], 0)
        scales = scales.where(is_active, 1)
        features, image_index = _prepend_zero_map(features), (image_index.long() + 1) * is_active
        targets, target_index = _prepend_zero_map(targets), (target_index.long() + 1) * is_active

    logits = dynamic_mask_head(features, params, locations, scales, image_index, stride=stride)
    probabilities = F.interpolate(logits[:, None], targets.shape[1:], mode="bilinear").sigmoid()
    return dice_loss(probabilities, targets.index_select(0, target_index.long()) != 0, weight)


def _prepend_zero_map(maps: Tensor) -> Tensor:
    return torch.cat([maps.new_zeros(1, *maps.shape[1:]), maps])
