"""Baselines built on the installed COCO mask libraries, and comparisons of RLE results."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from cpseg_fast import RLE

MASK_LIBRARIES = {
    name.replace("_", "-"): __import__(name, fromlist=["mask"]).mask
    for name in ("pycocotools", "hotcoco", "ultrafast_pycocotools")
    if find_spec(name)
}


def make_library_baselines(function: Callable[[Any], Any], prefix: str = "") -> dict[str, Callable[[], Any]]:
    """Bind `function` to the `mask` module of each installed library."""
    return {prefix + name: partial(function, library) for name, library in MASK_LIBRARIES.items()}


def to_column_major(masks: torch.Tensor) -> np.ndarray:
    """Convert [N,H,W] bool to pycocotools' Fortran-order [H,W,N]. torch transposes faster than NumPy."""
    return masks.mT.contiguous().cpu().numpy().view(np.uint8).T


def upsample_and_threshold(logits: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    """Convert [N,h,w] logits to [N,H,W] bool."""
    return F.interpolate(logits[None], size, mode="bilinear")[0] > 0


def upsample_and_encode(library: Any, logits: torch.Tensor, size: tuple[int, int]) -> list[dict]:
    """Chunks of four maps stay in the cache, and transposed maps produce column-major masks."""
    rles = []
    for chunk in logits.split(4):
        masks = upsample_and_threshold(chunk.mT.contiguous(), size[::-1])
        rles += library.encode(masks.cpu().numpy().view(np.uint8).T)
    return rles


def have_equal_strings(actual: list[dict], expected: list[dict]) -> bool:
    """The counts of `actual` are str; those of `expected` are str or bytes."""
    strings = [
        rle["counts"] if isinstance(rle["counts"], str) else rle["counts"].decode() for rle in expected
    ]
    return [rle["counts"] for rle in actual] == strings


def count_differing_pixels(actual: list[dict], expected: list[dict]) -> tuple[int, int]:
    """Return the total areas of the symmetric differences and of the unions of corresponding masks."""
    difference = area = 0
    for pair in zip(actual, expected, strict=True):
        masks = RLE.from_coco(pair)
        merged_bounds = masks.bounds.sort().values
        difference += int((merged_bounds[1::2] - merged_bounds[::2]).sum())
        area += int(masks.areas().sum())
    return difference, (area + difference) // 2


def have_similar_masks(actual: list[dict], expected: list[dict]) -> bool:
    """F.interpolate rounds in a different order, which changes a few pixels per million at the threshold."""
    difference, union = count_differing_pixels(actual, expected)
    return difference <= 2 + 2e-5 * union
