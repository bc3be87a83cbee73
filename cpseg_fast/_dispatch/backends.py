"""Backend selection. Every backend except the reference implements a protocol of protocols.py."""

import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import cast

import torch

from cpseg_fast import _native
from cpseg_fast._dispatch.cuda_kernels import CudaKernels
from cpseg_fast._dispatch.protocols import Kernels

BACKENDS = ("reference", "cpu", "triton", "cuda")


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.backend: str | None = None


_thread_state = _ThreadState()
_kernels: dict[str, Kernels] = {"cpu": _native.cpu}  # The GPU backends are loaded on first use.


@contextmanager
def use_backend(backend: str) -> Iterator[None]:
    """Run the current thread's ops on one backend, with no fallback.

    A backward pass runs on the backend of its forward pass, also outside the context.

    Args:
        backend: `"reference"`, `"cpu"`, `"triton"` or `"cuda"`.

    Returns:
        A context manager that restores the previous selection on exit.

    Raises:
        ValueError: If `backend` is not one of these names.
        RuntimeError: From an op inside the context, if the backend is unavailable or does not support the
            device of the op's tensors. The message gives the reason.

    Example:
        >>> pred, target = torch.ones(2, 2, 36, dtype=torch.float64)
        >>> with cpseg_fast.use_backend("reference"):
        ...     cpseg_fast.polar_iou_loss(pred, target)
        tensor(0., dtype=torch.float64)
    """
    _check_backend_name("backend", backend)
    previous, _thread_state.backend = _thread_state.backend, backend
    try:
        yield
    finally:
        _thread_state.backend = previous


def backend_status() -> dict[str, str | None]:
    """Report which backends can run on this machine and its current GPU.

    Returns:
        For each backend name, None if the backend is available, or else the reason why it is not.

    Example:
        >>> status = cpseg_fast.backend_status()
        >>> list(status), status["cpu"]
        (['reference', 'cpu', 'triton', 'cuda'], None)
    """
    return {backend: _get_unavailable_reason(backend) or _get_device_error(backend) for backend in BACKENDS}


def select_backend(tensor: torch.Tensor, *, core: bool = False) -> str:
    """Return the backend for an op on `tensor`. Only `core` ops have CUDA kernels; the others use Triton."""
    device_type = "cpu" if tensor.is_cpu else tensor.device.type
    if backend := _thread_state.backend:
        if not _supports_device(backend, device_type):
            requirement = "CPU tensors" if backend == "cpu" else "CUDA tensors"
            if backend == "triton":
                requirement += ", or TRITON_INTERPRET=1 before Triton is imported"
            raise RuntimeError(
                f"the {backend} backend needs {requirement}; the inputs are on {tensor.device}"
            )
    elif backend := os.environ.get("CPSEG_BACKEND"):
        _check_backend_name("CPSEG_BACKEND", backend)
    if not backend or not _supports_device(backend, device_type):
        return {"cpu": "cpu", "cuda": "triton"}.get(device_type, "reference")
    return "triton" if backend == "cuda" and not core else backend


def get_kernels(backend: str) -> Kernels:
    """Return the kernels of a backend that `select_backend` returned, loading them on first use."""
    if backend not in _kernels:
        if reason := _get_unavailable_reason(backend):
            raise RuntimeError(f"the {backend} backend cannot run: {reason}")
        _kernels[backend] = _load_gpu_kernels(backend)
    return _kernels[backend]


def _load_gpu_kernels(backend: str) -> Kernels:
    if backend == "cuda":
        # It implements only CoreKernels, and select_backend returns "cuda" only for core ops.
        return cast(Kernels, CudaKernels(import_module("cpseg_fast._cuda")))
    return import_module("cpseg_fast.kernels.backend")


def _check_backend_name(argument_name: str, backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"{argument_name} must be one of {', '.join(BACKENDS)}, not {backend!r}")


def _is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _supports_device(backend: str, device_type: str) -> bool:
    if backend == "triton":
        return device_type == "cuda" or (device_type == "cpu" and _is_interpreting())
    return backend in ("reference", device_type)


def _get_unavailable_reason(backend: str) -> str | None:
    if backend == "cuda" and not find_spec("cpseg_fast._cuda"):
        return "its kernels were not built; put nvcc on PATH and install cpseg-fast again"
    if backend == "triton" and not find_spec("triton"):
        return "Triton is not installed; run `pip install triton`"
    if backend == "triton" and not _is_interpreting():
        compilers = (os.environ.get("CC", ""), "gcc", "clang")
        if not any(map(shutil.which, compilers)):
            return "Triton needs a C compiler at run time; install gcc or clang, or set CC"
    return None


def _get_device_error(backend: str) -> str | None:
    """Return why an installed backend cannot use the current device, or None if it can."""
    if _supports_device(backend, "cpu"):
        return None
    if not torch.cuda.is_available():
        return "no CUDA device is present"
    kernels = get_kernels(backend) if backend == "cuda" else None
    return kernels.get_device_error(torch.cuda.current_device()) if isinstance(kernels, CudaKernels) else None
