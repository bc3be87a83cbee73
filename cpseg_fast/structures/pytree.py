"""Registers ragged structures as pytree nodes, so that torchvision's transforms cannot skip them silently.

A v2 transform flattens its input and ignores every leaf that is not a tensor. A structure's tensors are
therefore exposed as leaves, with a type whose kernels raise for each geometric transform.
"""

import sys
from collections.abc import Iterable
from dataclasses import fields
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor

from cpseg_fast._dispatch.torch_internals import is_transform_active, register_pytree_node
from cpseg_fast.checks import construct_unvalidated

GEOMETRIC_FUNCTIONALS = (
    *("horizontal_flip", "vertical_flip", "resize", "pad", "affine", "rotate", "perspective", "elastic"),
    *("crop", "center_crop", "resized_crop", "five_crop", "ten_crop"),
)


def register_structure(structure_type: type, tensor_count: int) -> None:
    """Register a dataclass whose first `tensor_count` fields are tensors, and whose others are hashable."""
    names = [field.name for field in fields(structure_type)]

    def flatten(structure: object) -> tuple[list[Any], tuple[Any, ...]]:
        values = [getattr(structure, name) for name in names]
        return [_add_guard(value) for value in values[:tensor_count]], tuple(values[tensor_count:])

    def unflatten(leaves: Iterable[Any], constants: tuple[Any, ...]) -> object:
        values = [_remove_guard(leaf) for leaf in leaves]
        if all(isinstance(value, Tensor) for value in values):
            return structure_type(*values, *constants)
        return construct_unvalidated(structure_type, *values, *constants)

    register_pytree_node(structure_type, names[:tensor_count], flatten, unflatten)


def _uses_guard() -> bool:
    """Tracers and `torch.func` also flatten their arguments, and need plain tensors."""
    is_traced = torch.compiler.is_compiling() or is_transform_active()
    return not is_traced and "torchvision.transforms.v2" in sys.modules


def _add_guard(value: Any) -> Any:
    return value.as_subclass(_create_guard_type()) if type(value) is Tensor and _uses_guard() else value


def _remove_guard(value: Any) -> Any:
    return value.as_subclass(Tensor) if _uses_guard() and type(value) is _create_guard_type() else value


@cache
def _create_guard_type() -> type[Tensor]:
    from torchvision.transforms.v2.functional import register_kernel
    from torchvision.tv_tensors import TVTensor

    class RaggedField(TVTensor):
        """A tensor of a `Polygons` or an `RLE`."""

    for functional in GEOMETRIC_FUNCTIONALS:
        register_kernel(functional, RaggedField)(_raise_transform_error)
    return RaggedField


def _raise_transform_error(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "torchvision's geometric transforms do not support cpseg_fast.Polygons or cpseg_fast.RLE. Pass dense "
        "masks as tv_tensors.Mask(rasterize(polygons, size)) or tv_tensors.Mask(rle.decode()), or transform "
        "the image alone and call polygons.transform(matrix)"
    )
