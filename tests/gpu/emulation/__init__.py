"""The `cuda` backend without a GPU: its own sources, launchers and Python layer, on CPU tensors."""

import os
import subprocess
import sys
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from cpseg_fast import PolarTargets
from cpseg_fast._dispatch import backends
from cpseg_fast._dispatch.cuda_kernels import CudaKernels

ROOT = Path(__file__).parents[3]
MODULE_NAME = "_cuda_emulated"


class EmulatedKernels(CudaKernels):
    def _get_stream(self, device_index):
        return 0

    def _launch(self, function, *arguments):
        """Fresh pages hold zeros, which would hide an output or workspace element that is never written."""
        outputs = arguments[-2:] if function.__name__ == "polar_encode" else arguments[-1:]
        for output in vars(outputs[0]).values() if isinstance(outputs[0], PolarTargets) else outputs:
            if output is not None:
                poison_memory(output)
        with PoisonedAllocations():
            super()._launch(function, *arguments)


def poison_memory(tensor):
    with _disable_current_modes():  # not a launch of the op
        tensor.untyped_storage().fill_(0x7B)
    return tensor


class PoisonedAllocations(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return poison_memory(result) if function is torch.Tensor.new_empty else result


class SkippedTritonKernels:
    def __getattr__(self, name):
        pytest.skip(f"{name} has no CUDA kernel, and the triton backend's tests cover it")


def build(root=ROOT, environment=os.environ):
    """Builds the module from the sources under `root`, if they have changed, and returns its path."""
    build_directory = "build/emulated"
    command = [
        sys.executable,
        "setup.py",
        "-q",
        "build_ext",
        "--build-lib",
        build_directory,
        "--build-temp",
        build_directory,
    ]
    (root / build_directory).mkdir(parents=True, exist_ok=True)
    with FileLock(root / build_directory / "lock"):
        subprocess.run(command, cwd=root, env={**environment, "CPSEG_MODULES": MODULE_NAME}, check=True)
    return root / build_directory / "cpseg_fast" / (MODULE_NAME + EXTENSION_SUFFIXES[0])


@cache
def load_kernels():
    spec = spec_from_file_location(MODULE_NAME, build())
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return EmulatedKernels(module)


def install(monkeypatch):
    supports_device, get_unavailable_reason = backends._supports_device, backends._get_unavailable_reason
    monkeypatch.setattr(
        backends,
        "_supports_device",
        lambda name, device: supports_device("cpu" if name == "cuda" else name, device),
    )
    monkeypatch.setattr(
        backends,
        "_get_unavailable_reason",
        lambda name: None if name == "cuda" else get_unavailable_reason(name),
    )
    monkeypatch.setitem(backends._kernels, "cuda", load_kernels())
    monkeypatch.setitem(backends._kernels, "triton", SkippedTritonKernels())
