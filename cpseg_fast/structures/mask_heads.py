from typing import NamedTuple

from torch import Tensor


class MaskHeads(NamedTuple):
    """The kernel arguments of CondInst's mask heads. csrc/core/mask_heads.h documents the fields."""

    features: Tensor
    params: Tensor
    locations: Tensor
    scales: Tensor
    image_index: Tensor
    weight: Tensor | None
    stride: int


def get_parameter_count(channels: int) -> int:
    """Return the number of weights and biases of one mask head whose features have `channels` channels.

    The layers are `channels + 2 -> 8 -> 8 -> 1`; the two extra inputs are the relative coordinates.
    """
    return ((channels + 2) * 8 + 8) + (8 * 8 + 8) + (8 + 1)
