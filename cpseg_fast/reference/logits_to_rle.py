from torch import Tensor

from cpseg_fast.reference.encode_rle import encode_rle
from cpseg_fast.reference.sampling import make_pixel_centers, sample_logits
from cpseg_fast.structures import RLE


def logits_to_masks(
    logits: Tensor,
    size: tuple[int, int],
    *,
    scale: tuple[float, float] | None = None,
    offset: tuple[float, float] = (0.0, 0.0),
    boxes: Tensor | None = None,
    threshold: float = 0.0,
) -> Tensor:
    """Reference implementation of `cpseg_fast.logits_to_masks`, without argument validation."""
    masks = sample_logits(logits, size, scale, offset) > threshold
    if boxes is not None:
        y, x = (make_pixel_centers(side, logits) for side in size)
        x0, y0, x1, y1 = boxes[:, :, None].unbind(1)
        masks &= ((y0 <= y) & (y < y1))[:, :, None] & ((x0 <= x) & (x < x1))[:, None]
    return masks


def logits_to_rle(
    logits: Tensor,
    size: tuple[int, int],
    *,
    scale: tuple[float, float] | None = None,
    offset: tuple[float, float] = (0.0, 0.0),
    boxes: Tensor | None = None,
    threshold: float = 0.0,
) -> RLE:
    """Reference implementation of `cpseg_fast.logits_to_rle`, without argument validation."""
    masks = logits_to_masks(logits, size, scale=scale, offset=offset, boxes=boxes, threshold=threshold)
    return encode_rle(masks)
