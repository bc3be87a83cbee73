import torch
import torch.nn.functional as F
from torch import Tensor

from cpseg_fast.checks import MAX_COORDINATE
from cpseg_fast.reference.encode_rle import encode_rle
from cpseg_fast.reference.sampling import interpolate_maps, make_pixel_centers
from cpseg_fast.structures import RLE


def paste_masks(
    masks: Tensor,
    boxes: Tensor,
    size: tuple[int, int],
    *,
    threshold: float = 0.5,
    convention: str = "detectron2",
) -> Tensor:
    """Reference implementation of `cpseg_fast.paste_masks`, without argument validation."""
    boxes = boxes.detach() if boxes.dtype == torch.float64 else boxes.detach().float()
    x0, y0, x1, y1 = boxes.unbind(1)
    is_on_canvas = (x0 < size[1]) & (y0 < size[0]) & (x1 > 0) & (y1 > 0)
    is_valid = boxes.isfinite().all(1) & (x0 < x1) & (y0 < y1) & is_on_canvas

    x0, y0, x1, y1 = boxes.clamp(-MAX_COORDINATE, MAX_COORDINATE)[:, :, None].unbind(1)
    y = _compute_positions(y0, y1, size[0], masks.shape[1], convention)
    x = _compute_positions(x0, x1, size[1], masks.shape[2], convention)
    samples = interpolate_maps(F.pad(masks, (1, 1, 1, 1)), y, x)
    is_set = samples > threshold if convention == "torchvision" else samples >= threshold
    return is_set & is_valid[:, None, None]


def paste_masks_rle(
    masks: Tensor,
    boxes: Tensor,
    size: tuple[int, int],
    *,
    threshold: float = 0.5,
    convention: str = "detectron2",
) -> RLE:
    """Reference implementation of `cpseg_fast.paste_masks_rle`, without argument validation."""
    return encode_rle(paste_masks(masks, boxes, size, threshold=threshold, convention=convention))


def _compute_positions(low: Tensor, high: Tensor, pixel_count: int, side: int, convention: str) -> Tensor:
    """Return each pixel center's position [N,pixel_count] on a mask with a border of one cell."""
    if convention == "torchvision":
        center, radius = (high + low) * 0.5, (high - low) * 0.5 * ((side + 2) / side)
        low, high = (center - radius).trunc(), (center + radius).trunc() + 1
    cell_count, offset = (side + 2, 0) if convention == "torchvision" else (side, 1)
    length = (high - low).float()
    scale = torch.full_like(length, cell_count) / length  # `cell_count / length` would round twice
    return (make_pixel_centers(pixel_count, low) - low.float()) * scale - 0.5 + offset
