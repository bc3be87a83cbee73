"""Preparation of kernel inputs and allocation of kernel outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cpseg_fast.checks import construct_unvalidated
from cpseg_fast.structures import Polygons
from cpseg_fast.structures.allocation import allocate_empty, allocate_zeros


def make_polygons(*tensors: Tensor) -> Polygons:
    """Reassemble a Polygons from the four tensors that a registered op receives."""
    return construct_unvalidated(Polygons, *map(Tensor.contiguous, tensors))


def allocate_canvas(like: Tensor, shape: Sequence[int], dtype: torch.dtype, backend: str) -> Tensor:
    """Allocate a sparse output: zeroed for the CPU backend and uninitialized for the GPU backends.

    CPU kernels write only the nonzero elements, and GPU kernels write all of them.
    """
    return allocate_zeros(shape, dtype) if backend == "cpu" else like.new_empty(shape, dtype=dtype)


def allocate_fake_row_masks(rows: Tensor, height: int, width: int, *_: object) -> Tensor:
    """The fake of an op that returns one dense mask for each row of its first argument."""
    return rows.new_empty((rows.shape[0], height, width), dtype=torch.bool)


def allocate_backend_zeros(like: Tensor, shape: Sequence[int], dtype: torch.dtype, backend: str) -> Tensor:
    return allocate_zeros(shape, dtype) if backend == "cpu" else like.new_zeros(shape, dtype=dtype)


def allocate_sum(like: Tensor, *_: object) -> Tensor:
    return like.new_empty((), dtype=torch.float32)


def allocate_grad(grad: Tensor, primal: Tensor, *_: object) -> Tensor:
    """Allocate the contiguous gradient of `primal`, the op's first argument."""
    return allocate_empty(primal, primal.shape, primal.dtype)


def allocate_dice_outputs(rows: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    """Allocate a dice loss [N], and its numerators and denominators [N,2] for the backward pass."""
    count = rows.shape[0]
    return rows.new_empty(count, dtype=torch.float32), rows.new_empty((count, 2), dtype=torch.float32)
