"""The per-location constants that the batched decoding kernels read."""

from typing import NamedTuple

from torch import Tensor

MAX_LENGTH_EXPONENT = 10.0  # a predicted length is at most exp(10) times two strides


class LocationGrid(NamedTuple):
    """The L locations of a feature pyramid, and the mapping from network input to original pixels."""

    points: Tensor  # [L,2] float32, as (x, y) in input pixels
    levels: Tensor  # [L] int64
    level_scales: Tensor  # [levels] float32: the learned factor of a length's exponent
    strides: Tensor  # [levels] float32
    ratio_x: float  # original pixels per input pixel
    ratio_y: float
