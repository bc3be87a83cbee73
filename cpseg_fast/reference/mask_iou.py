from torch import Tensor

from cpseg_fast.structures import RLE
from cpseg_fast.structures.rle import expand_runs


def mask_iou(a: RLE, b: RLE, crowd: Tensor | None = None) -> Tensor:
    """Reference implementation of `cpseg_fast.mask_iou`, without argument validation."""
    pixels_a, pixels_b = (expand_runs(masks).flatten(1).double() for masks in (a, b))
    intersection, area_a = pixels_a @ pixels_b.T, pixels_a.sum(1, keepdim=True)
    union = area_a + pixels_b.sum(1) - intersection
    return intersection / (union if crowd is None else area_a.where(crowd.bool(), union)).clamp(min=1)
