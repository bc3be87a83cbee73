"""The arguments with which ops sample maps of logits on a canvas."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cpseg_fast.checks import (
    FLOAT_DTYPES,
    MAX_COORDINATE,
    NUMERIC_DTYPES,
    check_pair,
    check_tensor,
    validate_float,
    validate_size,
)


class Sampling(NamedTuple):
    scale_y: float  # map cells per canvas pixel
    scale_x: float
    threshold: float
    offset_y: float = 0.0  # in map cells
    offset_x: float = 0.0


def validate_maps(name: str, maps: Tensor, like: Tensor | None = None) -> Tensor:
    """Return `maps` [C,h,w], detached and in a dtype that the kernels read. Sampling is in float32."""
    check_tensor(name, maps, ("C", "h", "w"), FLOAT_DTYPES, like)
    validate_size(f"{name}'s height and width", maps.shape[1:], low=1)
    return maps.detach().float() if maps.dtype == torch.float64 else maps.detach()


def validate_scale(scale: Any) -> tuple[float, float] | None:
    if scale is None:
        return None
    check_pair("scale", scale, "(scale_y, scale_x)")
    return validate_float("scale", scale[0], 1 / MAX_COORDINATE, MAX_COORDINATE), validate_float(
        "scale", scale[1], 1 / MAX_COORDINATE, MAX_COORDINATE
    )


def validate_offset(offset: Any) -> tuple[float, float]:
    check_pair("offset", offset, "(offset_y, offset_x)")
    offset_y = validate_float("offset", offset[0], -MAX_COORDINATE, MAX_COORDINATE)
    return offset_y, validate_float("offset", offset[1], -MAX_COORDINATE, MAX_COORDINATE)


def validate_options(
    size: object, scale: object, offset: object, threshold: object
) -> tuple[tuple[int, int], tuple[float, float] | None, tuple[float, float], float]:
    """Validate and return the options that every op with the sampling rule has."""
    return (
        validate_size("size", size),
        validate_scale(scale),
        validate_offset(offset),
        validate_float("threshold", threshold),
    )


def validate_boxes(boxes: Tensor, rows: Tensor, backend: str) -> Tensor:
    """Return `boxes` [N,4], detached and in a dtype that `backend` reads. `rows` has one row for each box."""
    check_tensor("boxes", boxes, (rows.shape[0], 4), NUMERIC_DTYPES, rows)
    # float32 holds every integer up to MAX_COORDINATE.
    return boxes.float() if backend == "cpu" and not boxes.is_floating_point() else boxes.detach()


def make_sampling(
    maps: Tensor,
    size: tuple[int, int],
    scale: Sequence[float] | None,
    offset: Sequence[float],
    threshold: float,
) -> Sampling:
    """With `scale=None` and no offset, the maps cover the canvas exactly."""
    scale_y, scale_x = scale or (maps.shape[1] / max(size[0], 1), maps.shape[2] / max(size[1], 1))
    return Sampling(scale_y, scale_x, threshold, offset[0], offset[1])
