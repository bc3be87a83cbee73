"""Resamples the pixels and the polygons of a crop, each in one kernel call."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpseg_fast import Polygons, _native
from cpseg_fast.checks import construct_unvalidated
from cpseg_fast.data.images import resize_image


class CroppedPolygons(NamedTuple):
    """The M instances that have a part inside their box."""

    polygons: Polygons
    rows: np.ndarray  # [M], into the arguments of `crop_polygons`
    full_areas: np.ndarray  # [M], after the transform and before clipping


def resize_and_flip(pixels: Tensor, size: tuple[int, int], flip_x: bool, flip_y: bool) -> Tensor:
    """Return `resize_image` of CPU `pixels [C,H,W]`, flipped along the selected axes."""
    if pixels.dtype == torch.float32:
        output = pixels.new_empty((pixels.shape[0], *size))
        _native.cpu.resize_and_flip(pixels, flip_x, flip_y, output)
        return output
    pixels, dims = resize_image(pixels, size), [2] * flip_x + [1] * flip_y
    if not dims:
        return pixels
    if pixels.dtype == torch.uint16:  # flip has no uint16 kernel
        return pixels.view(torch.int16).flip(dims).view(torch.uint16)
    return pixels.flip(dims)


def crop_polygons(
    polygons: Polygons, index: np.ndarray, matrices: np.ndarray, boxes: np.ndarray
) -> CroppedPolygons:
    """Transform `polygons[index]` by `matrices [N,2,3]`, and clip them to `boxes [N,4]` (Sutherland-Hodgman).

    `polygons` must be on the CPU and have valid starts, which any of their measuring methods checks.
    """
    assert (matrices.shape, boxes.shape) == ((len(index), 2, 3), (len(index), 4))
    outputs: tuple[Tensor, ...] = _native.cpu.crop_polygons(
        *polygons.get_tensors(),
        np.ascontiguousarray(index, np.int64),
        np.ascontiguousarray(matrices, np.float64),
        np.ascontiguousarray(boxes, np.float64),
    )
    coordinates, *structure, rows, full_areas = outputs
    cropped = construct_unvalidated(Polygons, coordinates.view(-1, 2), *structure)
    return CroppedPolygons(cropped, rows.numpy(), full_areas.numpy())
