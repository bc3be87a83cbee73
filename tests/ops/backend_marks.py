"""Backend selections for the tests of ops without a CUDA kernel, whose `cuda` backend would repeat Triton."""

import pytest
import torch

_SLOW_TRITON = pytest.param("triton", marks=() if torch.cuda.is_available() else pytest.mark.deep)

on_all_backends = pytest.mark.parametrize("backend", ["reference", "cpu", "triton"], indirect=True)
# For tests that take seconds under Triton's interpreter.
on_kernels_with_deep_triton = pytest.mark.parametrize("backend", ["cpu", _SLOW_TRITON], indirect=True)
