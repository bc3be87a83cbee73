"""Stops glibc from returning the memory of one batch to the system, which the next would fault in again."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
MAX_MMAP_THRESHOLD = 32 << 20  # the maximum of glibc's own dynamic threshold
INFERENCE_RETAINED_BYTES, TRAINING_RETAINED_BYTES = 1 << 28, 1 << 30

_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_retained_bytes = 0


def retain_inference_memory() -> None:
    """Let the process keep at least `INFERENCE_RETAINED_BYTES` of free heap from now on."""
    _set_retained_bytes(max(_retained_bytes, INFERENCE_RETAINED_BYTES))


@contextmanager
def retain_training_memory() -> Iterator[None]:
    """Let the process keep `TRAINING_RETAINED_BYTES` of free heap, and release them afterwards."""
    _set_retained_bytes(TRAINING_RETAINED_BYTES)
    try:
        yield
    finally:
        _set_retained_bytes(INFERENCE_RETAINED_BYTES)
        if _libc:
            _libc.malloc_trim(0)


def _set_retained_bytes(byte_count: int) -> None:
    global _retained_bytes
    _retained_bytes = byte_count
    if _libc:
        _libc.mallopt(M_MMAP_THRESHOLD, MAX_MMAP_THRESHOLD)
        _libc.mallopt(M_TRIM_THRESHOLD, byte_count)
