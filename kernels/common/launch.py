"""Kernel declaration and launch, and every difference between compilation targets."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.target_info import is_hip

from cpseg_fast.kernels.common.launch_cache import CachingKernel

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# The interpreter's cost is per instruction, not per lane, so it gets larger blocks. Tests patch this flag.
use_interpreter_block_sizes: bool = INTERPRETED.value

# Launch option. Without it ptxas may spill a few registers to raise occupancy.
NO_SPILLS = {"maxnreg": 255}

_IS_INTERPRETED = bool(INTERPRETED.value)
_IS_HIP = torch.version.hip is not None
_HAS_MULTIPLE_GPUS = torch.cuda.device_count() > 1


def select_block_size(gpu: int, *, interpreted: int) -> int:
    """Return the block size for the current execution mode. No result may depend on it."""
    return interpreted if use_interpreter_block_sizes else gpu


def define_kernel(*aligned: str) -> Callable[[Callable[..., None]], Any]:
    """Return a `triton.jit` decorator for a kernel that compiles once for all sizes and addresses.

    By default Triton specializes on each integer that equals 1 and on each integer or pointer that is a
    multiple of 16. Here only the parameters named in `aligned`, which vectorized accesses need, specialize.
    """

    def decorate(function: Callable[..., None]) -> Any:
        parameters = inspect.signature(function).parameters.values()
        names = [p.name for p in parameters if p.name not in aligned and p.annotation is not tl.constexpr]
        jit = triton.jit if _IS_INTERPRETED or _IS_HIP else CachingKernel
        return jit(function, do_not_specialize=names, do_not_specialize_on_alignment=names)

    return decorate


def remove_nvidia_options(options: dict[str, Any]) -> None:
    """Delete from `options` the launch options that Triton's AMD backend rejects."""
    options.pop("maxnreg", None)


@triton.constexpr_function
def get_dot_precision() -> str:
    """Return the fastest `input_precision` of `tl.dot` with float32 accuracy on the compilation target."""
    return "ieee" if INTERPRETED or is_hip() else "tf32x3"


def _find_device_index(values: Iterable[Any]) -> int:
    """Return the GPU index of the first CUDA tensor in `values` or their nested tuples, or else -1."""
    for value in values:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            return value.get_device()
        if isinstance(value, tuple) and (index := _find_device_index(value)) >= 0:
            return index
    return -1


def launch_kernel(kernel: Any, grid: int | tuple[int, ...], /, *arguments: Any, **options: Any) -> None:
    """Launch `kernel` on the current stream of its first tensor argument's device. An empty grid is a no-op.

    `options` holds keyword arguments of the kernel and Triton's launch options. `enable_fp_fusion` defaults
    to False, because the fill and sampling rules round each product and each sum separately.
    """
    if not isinstance(grid, tuple):
        grid = (grid,)
    if 0 in grid:
        return
    options.setdefault("enable_fp_fusion", False)
    if _IS_HIP:
        remove_nvidia_options(options)
    if _IS_INTERPRETED:
        with np.errstate(all="ignore"):  # masked lanes hold arbitrary values, which NumPy would warn about
            kernel[grid](*arguments, **options)
    elif _HAS_MULTIPLE_GPUS:
        with torch.cuda.device(_find_device_index((*arguments, *options.values()))):
            kernel[grid](*arguments, **options)
    else:
        kernel[grid](*arguments, **options)


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor
