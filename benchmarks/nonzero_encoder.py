"""The GPU baseline for RLE output: dense masks, a batched `nonzero`, and one transfer of the transitions.

The strings are written by this library's C++ encoder, so the comparison does not charge the baseline for a
Python loop on the host.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from cpseg_fast import RLE


def encode_with_sort(masks: Tensor) -> list[dict]:
    """Find the transitions of [N,H,W] bool masks in row-major order, then sort them to column-major."""
    count, height, width = masks.shape
    # An extra column holds the transition that ends a run at the last pixel.
    transitions = masks.new_zeros(count, height, width + 1)
    torch.ne(masks[:, 1:], masks[:, :-1], out=transitions[:, 1:, :width])
    transitions[:, 0, :width] = masks[:, 0]
    transitions[:, 0, 1:] ^= masks[:, -1]
    index, row, column = transitions.nonzero().unbind(1)
    keys = index * (height * width + 1) + column * height + row
    return write_strings(keys.sort().values, masks.shape)


def encode_with_transpose(masks: Tensor) -> list[dict]:
    """Transpose [N,H,W] bool masks first, so that `nonzero` returns the transitions in order."""
    count, height, width = masks.shape
    padded = masks.new_zeros(count, height * width + 2)
    padded[:, 1:-1].view(count, width, height).copy_(masks.mT)
    keys = (padded[:, 1:] != padded[:, :-1]).view(-1).nonzero()[:, 0]
    return write_strings(keys, masks.shape)


def write_strings(keys: Tensor, shape: torch.Size) -> list[dict]:
    """`keys` holds `mask_index * (height * width + 1) + position` for each transition, in ascending order."""
    count, height, width = shape
    stride = height * width + 1
    starts = torch.searchsorted(keys, torch.arange(0, (count + 1) * stride, stride, device=keys.device))
    starts, bounds = torch.cat([starts, keys % stride]).cpu().split([count + 1, len(keys)])
    return RLE(bounds, starts, (height, width)).to_coco()


def make_nonzero_baselines(compute_masks: Callable[[], Tensor], device: str, prefix: str = "") -> dict:
    """Return both encoders applied to `compute_masks()`, by name. A CPU has faster baselines."""
    if device == "cpu":
        return {}
    return {
        f"{prefix}PyTorch nonzero and sort": lambda: encode_with_sort(compute_masks()),
        f"{prefix}PyTorch transpose and nonzero": lambda: encode_with_transpose(compute_masks()),
    }
