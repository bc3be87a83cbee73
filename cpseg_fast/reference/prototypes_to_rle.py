import torch
from torch import Tensor

from cpseg_fast.reference.encode_rle import encode_rle
from cpseg_fast.reference.logits_to_rle import logits_to_masks
from cpseg_fast.structures import RLE


def prototypes_to_masks(
    prototypes: Tensor,
    coefficients: Tensor,
    boxes: Tensor,
    size: tuple[int, int],
    *,
    scale: tuple[float, float] | None = None,
    offset: tuple[float, float] = (0.0, 0.0),
    threshold: float = 0.0,
) -> Tensor:
    """Reference implementation of `cpseg_fast.prototypes_to_masks`, without argument validation."""
    # A matrix product would add the channels in an unspecified order.
    logits = prototypes.new_zeros((len(coefficients), *prototypes.shape[1:]), dtype=torch.float32)
    for prototype, weights in zip(prototypes.detach().float(), coefficients.detach().float().T, strict=True):
        logits += weights[:, None, None] * prototype
    return logits_to_masks(logits, size, scale=scale, offset=offset, boxes=boxes, threshold=threshold)


def prototypes_to_rle(
    prototypes: Tensor,
    coefficients: Tensor,
    boxes: Tensor,
    size: tuple[int, int],
    *,
    scale: tuple[float, float] | None = None,
    offset: tuple[float, float] = (0.0, 0.0),
    threshold: float = 0.0,
) -> RLE:
    """Reference implementation of `cpseg_fast.prototypes_to_rle`, without argument validation."""
    return encode_rle(
        prototypes_to_masks(
            prototypes, coefficients, boxes, size, scale=scale, offset=offset, threshold=threshold
        )
    )
