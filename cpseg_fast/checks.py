"""Argument validation. `check_*` functions only raise; `validate_*` functions return the normalized value."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

# The maximum height or width of a canvas, and the magnitude to which coordinates are clamped.
MAX_COORDINATE = 1 << 20
# The minimum height or width of a box that can be divided into cells.
MIN_BOX_SIZE = 1e-6

KERNEL_FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*KERNEL_FLOAT_DTYPES, torch.float64)
INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
NUMERIC_DTYPES = (*FLOAT_DTYPES, *INTEGER_DTYPES)
MASK_DTYPES = (torch.bool, torch.uint8)


def check_tensor(
    name: str,
    tensor: Any,
    shape: Sequence[int | str],
    dtypes: Collection[torch.dtype],
    like: Tensor | None = None,
) -> None:
    """Check the type, dtype, shape and device of an argument.

    `shape` has an integer for each fixed dimension and a symbol, such as "N", for each unconstrained one.
    If `like` is given, `tensor` must be on its device.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    actual_shape = tensor.shape
    matches = len(actual_shape) == len(shape)
    for dim in range(len(actual_shape) if matches else 0):
        if type(shape[dim]) is not str and actual_shape[dim] != shape[dim]:
            matches = False
    if not matches:
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], not {list(actual_shape)}")
    if like is not None and tensor.device != like.device:
        raise ValueError(f"{name} must be on {like.device} like the other arguments, not on {tensor.device}")


def check_no_grad(name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} has requires_grad=True, but this op is not differentiable with respect to {name}; "
            f"pass {name}.detach()"
        )


def check_precision(**tensors: Tensor) -> None:
    """Reject float64 tensors, because the kernels compute in float32."""
    for name, tensor in tensors.items():
        if tensor.dtype == torch.float64:
            raise TypeError(
                f"{name} must be float32, float16 or bfloat16; only the reference backend accepts float64"
            )


def check_range(name: str, indices: Tensor, count: int | None, first: int = 0) -> None:
    """Check that `indices` lie in [first, count). A `count` of None means no upper bound.

    Only CPU tensors are checked, to avoid a synchronization. GPU kernels skip out-of-range indices.
    """
    if not indices.is_cpu or not indices.numel():
        return
    is_small = indices.dim() == 1 and indices.shape[0] <= 32  # tolist() is then faster than aminmax()
    for value in indices.tolist() if is_small else map(int, torch.aminmax(indices)):
        if value < first or (count is not None and value >= count):
            bounds = f"at least {first}" if count is None else f"in [{first}, {count})"
            raise ValueError(f"{name} must be {bounds}, but contains {value}")


def check_instances(count: int, labels: Any, image_index: Any, crowd: Any, like: Tensor) -> None:
    """Check the class, image index and optional crowd flag of each of `count` instances."""
    check_tensor("labels", labels, (count,), INTEGER_DTYPES, like)
    check_tensor("image_index", image_index, (count,), INTEGER_DTYPES, like)
    if crowd is not None:
        check_tensor("crowd", crowd, (count,), (torch.bool, *INTEGER_DTYPES), like)


def check_planes(labels: Tensor, image_index: Tensor, batch_size: int, classes: int) -> None:
    """Check that each (image_index, label) pair selects a plane of a [batch_size, classes, h, w] tensor."""
    check_range("labels", labels, classes)
    check_range("image_index", image_index, batch_size)


def validate_int(name: str, value: Any, low: int, high: int) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, Integral | torch.SymInt):
            raise TypeError(f"{name} must be an integer, not {value!r}")
        value = value if isinstance(value, torch.SymInt) else int(value)
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")
    return value


def validate_float(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if not isinstance(value, float | int | Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")
    return float(value)


def check_pair(name: str, pair: Any, meaning: str) -> None:
    if not hasattr(pair, "__len__") or len(pair) != 2:
        raise (ValueError if hasattr(pair, "__len__") else TypeError)(
            f"{name} must be {meaning}, not {pair!r}"
        )


def validate_size(name: str, size: Any, low: int = 0) -> tuple[int, int]:
    check_pair(name, size, "(height, width)")
    return validate_int(name, size[0], low, MAX_COORDINATE), validate_int(name, size[1], low, MAX_COORDINATE)


def check_option(name: str, value: Any, options: Sequence[str]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")


def construct_unvalidated[T](dataclass_type: type[T], *values: Any) -> T:
    """Construct a dataclass from valid field values, skipping checks that cost as much as a small op."""
    instance = object.__new__(dataclass_type)
    for name, value in zip(dataclass_type.__annotations__, values, strict=True):
        object.__setattr__(instance, name, value)
    return instance
