"""CPU fallback for geometry ops on devices without float64."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from cpseg_fast.structures import RLE, PolarTargets, Polygons
from cpseg_fast.structures.polygons import get_geometry_device


def needs_float64[**P, R](op: Callable[P, R]) -> Callable[P, R]:
    """Wrap `op` to run on the CPU if its inputs are on a device without float64, and move the result back."""

    @wraps(op)
    def run_with_fallback(*args: P.args, **kwargs: P.kwargs) -> R:
        for value in (*args, *kwargs.values()):
            tensor = value.bounds if type(value) is RLE else value
            if (
                isinstance(tensor, Tensor)
                and not tensor.is_cpu
                and get_geometry_device(tensor.device) != tensor.device
            ):
                cpu_kwargs = {name: _move_to_device(argument, "cpu") for name, argument in kwargs.items()}
                return _move_to_device(op(*_move_to_device(args, "cpu"), **cpu_kwargs), tensor.device)
        return op(*args, **kwargs)

    return run_with_fallback


def _move_to_device(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, PolarTargets):
        return replace(
            value,
            **{field.name: _move_to_device(getattr(value, field.name), device) for field in fields(value)},
        )
    if type(value) is tuple:
        return tuple(_move_to_device(item, device) for item in value)
    return value.to(device) if isinstance(value, Tensor | Polygons | RLE) else value
