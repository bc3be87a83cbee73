"""A `JITFunction` whose repeated launches call the compiled kernel directly.

On every launch, `JITFunction.run` specializes each argument, formats the options, reads environment variables
and compares each global constant that the kernel uses. That takes longer than most kernels here run.
"""

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import driver

type Getter = Callable[[dict[str, Any]], tuple[Any, ...]]


def _make_getter(names: Sequence[str]) -> Getter:
    """Return a function from keyword arguments to the tuple of the values of `names`."""
    return itemgetter(*names) if len(names) > 1 else lambda kwargs: tuple([kwargs[name] for name in names])


def _get_specialization(value: Any) -> Hashable:
    """Return every property of a run-time argument that Triton can specialize on."""
    if hasattr(value, "data_ptr"):
        return value.dtype, value.data_ptr() % 16 == 0
    if isinstance(value, tuple):
        return type(value), *map(_get_specialization, value)
    if type(value) is int:
        return value == 1, value % 16 == 0, -(1 << 31) <= value < 1 << 31, value < 1 << 63
    return float if type(value) is float else value


class _Variants:
    """The compiled variants of one kernel, for launches with one sequence of keyword names."""

    def __init__(self, kernel: triton.JITFunction, names: Sequence[str]) -> None:
        constants, pointers, specialized = [name for name in names if name not in kernel.arg_names], [], []
        for parameter in kernel.params:
            annotation = kernel.signature.parameters[parameter.name].annotation
            if parameter.is_constexpr:
                constants.append(parameter.name)
            elif not (parameter.do_not_specialize and parameter.do_not_specialize_on_alignment):
                specialized.append(parameter.name)
            elif not isinstance(annotation, tl.dtype):  # an annotated scalar has one type for all values
                pointers.append(parameter.name)
        self.get_arguments = _make_getter(kernel.arg_names)
        self.get_constants = _make_getter(constants)
        self.get_pointers = _make_getter(pointers)
        self.get_specialized = _make_getter(specialized)
        self.compiled: dict[Hashable, Any] = {}


class CachingKernel(triton.JITFunction):
    """Caches the compiled kernel of each launch that passes all arguments by keyword. NVIDIA targets only."""

    def __init__(self, function: Callable[..., None], **options: Any) -> None:
        super().__init__(function, **options)
        self._variants: dict[tuple[str, ...], _Variants | None] = {}

    def run(self, *args: Any, grid: tuple[int, ...], warmup: bool, **kwargs: Any) -> Any:
        names = tuple(kwargs)
        if names not in self._variants:
            self._variants[names] = _Variants(self, names) if set(self.arg_names) <= set(names) else None
        variants = self._variants[names]
        if warmup or variants is None:
            return super().run(*args, grid=grid, warmup=warmup, **kwargs)

        active_driver = driver.active
        device = active_driver.get_current_device()
        key = (
            device,
            variants.get_constants(kwargs),
            *[
                value.dtype if type(value) is Tensor else _get_specialization(value)
                for value in variants.get_pointers(kwargs)
            ],
            *map(_get_specialization, variants.get_specialized(kwargs)),
        )
        compiled = variants.compiled.get(key)
        if compiled is None:
            compiled = variants.compiled[key] = super().run(grid=grid, warmup=False, **kwargs)
        else:
            stream = active_driver.get_current_stream(device)
            compiled[(*grid, 1, 1)[:3]](*variants.get_arguments(kwargs), stream=stream)
        return compiled
