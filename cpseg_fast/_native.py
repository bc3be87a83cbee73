"""Loads the build of the C++ kernels for the instruction set of this processor."""

from importlib import import_module

import torch

# Uses torch's CPU detection, so ATEN_CPU_CAPABILITY overrides the instruction set of both libraries.
INSTRUCTION_SET = {"AVX512": "avx512", "AVX2": "avx2"}.get(
    torch.backends.cpu.get_cpu_capability(), "portable"
)

cpu = import_module(f"cpseg_fast._cpu_{INSTRUCTION_SET}")
