import torch
import torch.nn.functional as F
from torch import Tensor

from cpseg_fast.structures import RLE, ragged


def encode_rle(masks: Tensor) -> RLE:
    """Reference implementation of `cpseg_fast.encode_rle`, without argument validation."""
    mask_count, height, width = masks.shape
    pixels = F.pad(masks.bool().transpose(1, 2).flatten(1), (1, 1))
    mask_index, bounds = (pixels[:, 1:] != pixels[:, :-1]).nonzero(as_tuple=True)
    return RLE(
        bounds, ragged.compute_starts(torch.bincount(mask_index, minlength=mask_count)), (height, width)
    )
