"""The CUDA backend's status on GPUs that cannot run its kernels, with a mock of the native module."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import cpseg_fast
from cpseg_fast._dispatch import backends
from cpseg_fast._dispatch.cuda_kernels import CudaKernels


@pytest.fixture
def native_module(monkeypatch):
    module = mock.Mock()
    monkeypatch.setitem(backends._kernels, "cuda", CudaKernels(module))
    monkeypatch.setattr(backends, "_get_unavailable_reason", lambda backend: None)
    replacements = {
        "is_available": True,
        "current_device": 0,
        "current_stream": mock.Mock(),
        "device": nullcontext(),
        "get_device_name": "Tesla V100",
        "get_device_capability": (7, 0),
    }
    for name, value in replacements.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    return module


def test_supported_gpu_is_available(native_module):
    native_module.get_device_error.return_value = ""
    assert cpseg_fast.backend_status()["cuda"] is None


def test_gpu_without_compiled_code_is_named_in_status_and_error(native_module):
    native_module.get_device_error.return_value = "no kernel image is available"
    native_module.rasterize.side_effect = RuntimeError("CUDA kernel launch failed")
    reason = cpseg_fast.backend_status()["cuda"]
    assert "no kernel image" in reason and "Tesla V100" in reason and "TORCH_CUDA_ARCH_LIST=7.0" in reason
    with pytest.raises(RuntimeError, match=r"TORCH_CUDA_ARCH_LIST=7\.0"):
        backends.get_kernels("cuda").rasterize(torch.zeros(1, 3, 2), torch.zeros(1, 2, 2))


def test_rocm_is_unavailable(native_module, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "ROCm" in cpseg_fast.backend_status()["cuda"]
