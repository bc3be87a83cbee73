"""Allocation of large CPU outputs, whose cost is dominated by page faults."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGE_BYTES = 2 << 20
_MMAP_THRESHOLD = 32 << 20  # glibc reuses mapped memory for blocks up to this size.
_PARALLEL_GRAIN = 1 << 15  # torch parallelizes a fill of at least this many elements.
_NUMPY_DTYPES = {torch.bool: np.bool_, torch.int8: np.int8, torch.float32: np.float32}


def allocate_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate CPU zeros through NumPy, whose pages are zeroed on first access; torch fills them eagerly."""
    element_count = math.prod(shape)
    byte_count = element_count * dtype.itemsize
    if element_count < _PARALLEL_GRAIN:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    if byte_count <= _MMAP_THRESHOLD and dtype in _NUMPY_DTYPES:  # Avoids the overhead of a view.
        return torch.from_numpy(np.zeros(shape, _NUMPY_DTYPES[dtype]))
    if byte_count <= _MMAP_THRESHOLD:
        buffer = np.zeros(byte_count, np.uint8)
    else:  # An aligned huge page costs one fault, and an unaligned remainder costs hundreds.
        buffer = np.zeros(byte_count + 2 * _HUGE_PAGE_BYTES, np.uint8)
        buffer = buffer[-buffer.ctypes.data % _HUGE_PAGE_BYTES :][:byte_count]
    return torch.from_numpy(buffer.reshape(*shape[:-1], -1)).view(dtype)


def allocate_empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Like `like.new_empty`, but backed by huge pages for a CPU tensor above the mmap threshold."""
    if type(like) is Tensor and like.is_cpu and math.prod(shape) * dtype.itemsize > _MMAP_THRESHOLD:
        return allocate_zeros(shape, dtype)
    return like.new_empty(shape, dtype=dtype)
