"""Validation and packing of the arguments shared by `dynamic_mask_head` and `dynamic_mask_dice_loss`."""

import torch
from torch import Tensor

from cpseg_fast.checks import (
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    MAX_COORDINATE,
    NUMERIC_DTYPES,
    check_no_grad,
    check_range,
    check_tensor,
    validate_int,
    validate_size,
)
from cpseg_fast.structures.mask_heads import MaskHeads, get_parameter_count

MAX_CHANNELS = 16

# The schema arguments that carry the leading fields of a MaskHeads.
HEADS_SCHEMA = "Tensor features, Tensor params, Tensor locations, Tensor scales, Tensor image_index"


def check_heads(
    features: Tensor, params: Tensor, locations: Tensor, scales: Tensor, image_index: Tensor
) -> None:
    check_tensor("features", features, ("B", "C", "h", "w"), FLOAT_DTYPES)
    channels = validate_int("features' channel count", features.shape[1], 1, MAX_CHANNELS)
    validate_size("features' height and width", features.shape[2:], low=1)
    check_tensor("params", params, ("N", get_parameter_count(channels)), FLOAT_DTYPES, features)
    check_tensor("locations", locations, (params.shape[0], 2), NUMERIC_DTYPES, features)
    check_tensor("scales", scales, params.shape[:1], NUMERIC_DTYPES, features)
    check_tensor("image_index", image_index, params.shape[:1], INTEGER_DTYPES, features)
    check_no_grad("locations", locations)
    check_no_grad("scales", scales)


def validate_stride(stride: int) -> int:
    return validate_int("stride", stride, 1, MAX_COORDINATE)


def check_index(name: str, index: Tensor, count: int, weight: Tensor | None = None) -> None:
    """Check that `index` lies in [0, count), except in rows of weight 0, which the kernels skip."""
    if index.is_cpu and not torch.compiler.is_compiling():
        check_range(name, index if weight is None else index[weight != 0], count)


def make_mask_heads(
    features: Tensor,
    params: Tensor,
    locations: Tensor,
    scales: Tensor,
    image_index: Tensor,
    weight: Tensor | None,
    stride: int,
) -> MaskHeads:
    check_index("image_index", image_index, features.shape[0], weight)
    params, locations, scales = (tensor.float().contiguous() for tensor in (params, locations, scales))
    weight = None if weight is None else weight.float().contiguous()
    return MaskHeads(features, params, locations, scales, image_index.long().contiguous(), weight, stride)


def allocate_head_grads(grad: Tensor, features: Tensor, params: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    """Allocate the gradients of `features` and `params`. The latter is float32; autograd casts it."""
    return torch.empty_like(features), params.new_empty(params.shape, dtype=torch.float32)
