"""The host side of a Triton launch, with mocks in place of the driver and the compiler."""

from itertools import product
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from cpseg_fast.kernels.common import launch, launch_cache
from tests.gpu.triton_compiler import get_binder


def sample_kernel(values_ptr, aligned_ptr, pair, count: tl.int64, width: tl.int32, BLOCK: tl.constexpr = 4):
    pass


def make_arguments(**overrides):
    values = torch.zeros(8)
    arguments = {"values_ptr": values, "aligned_ptr": values, "pair": (values, 2), "count": 3, "width": 3}
    return {"BLOCK": 8, **arguments, **overrides}


@pytest.fixture
def kernel(monkeypatch):
    """A `CachingKernel` whose compiled kernels are mocks, with Triton's specialization as an attribute."""

    def compile_kernel(self, *args, grid, warmup, **kwargs):
        return mock.MagicMock(specialization=get_binder(self)(*args, **kwargs)[1:])

    monkeypatch.setattr(triton.JITFunction, "run", compile_kernel)
    monkeypatch.setattr(launch_cache, "driver", mock.Mock())
    monkeypatch.setattr(launch, "_IS_INTERPRETED", False)
    monkeypatch.setattr(launch, "_IS_HIP", False)
    return launch.define_kernel("aligned_ptr", "width")(sample_kernel)


def test_cache_separates_all_variants_that_triton_separates(kernel):
    values = torch.zeros(8)
    choices = {
        "values_ptr": [values, values[1:], values.half(), None, 1, 1 << 40, 1.0],
        "aligned_ptr": [values, values[1:], None],
        "pair": [(values, 2), (values[1:], 2), (values, 1), (values, 16), (None, 2)],
        "width": [3, 1, 16],
        "BLOCK": [8, 16],
        "num_warps": [1, 4],
    }
    for case in product(*choices.values()):
        arguments = make_arguments(**dict(zip(choices, case, strict=True)))
        assert kernel[(1,)](**arguments).specialization == get_binder(kernel)(**arguments)[1:]


def test_cached_launch_passes_grid_arguments_and_stream(kernel):
    compiled = kernel[(1,)](**make_arguments())
    arguments = make_arguments(values_ptr=torch.zeros(8)[1:], count=1 << 40, width=5)
    assert kernel[(7, 2)](**arguments) is compiled
    compiled.__getitem__.assert_called_once_with((7, 2, 1))
    stream = launch_cache.driver.active.get_current_stream.return_value
    compiled[7, 2, 1].assert_called_once_with(*(arguments[name] for name in kernel.arg_names), stream=stream)


def test_each_device_has_its_own_compiled_kernel(kernel):
    compiled = kernel[(1,)](**make_arguments())
    launch_cache.driver.active.get_current_device.return_value = 1
    assert kernel[(1,)](**make_arguments()) is not compiled


def test_positional_and_default_arguments_bypass_cache(kernel):
    arguments = make_arguments()
    del arguments["BLOCK"]
    assert kernel[(1,)](**arguments) is not kernel[(1,)](**arguments)
    assert kernel[(1,)](*arguments.values(), BLOCK=8) is not kernel[(1,)](*arguments.values(), BLOCK=8)


def test_launch_selects_device_of_first_gpu_tensor(monkeypatch):
    monkeypatch.setattr(launch, "_IS_INTERPRETED", False)
    monkeypatch.setattr(launch, "_HAS_MULTIPLE_GPUS", True)
    tensor = mock.Mock(spec=torch.Tensor, is_cuda=True, get_device=lambda: 1)
    with mock.patch("torch.cuda.device") as device_guard:
        launch.launch_kernel(mock.MagicMock(), 1, count=3, optional_ptr=None, pair=(tensor, 2))
    device_guard.assert_called_once_with(1)


@pytest.mark.parametrize(("is_hip", "expected"), [(False, launch.NO_SPILLS), (True, {})])
def test_register_limit_is_passed_to_nvidia_only(monkeypatch, is_hip, expected):
    monkeypatch.setattr(launch, "_IS_HIP", is_hip)
    kernel = mock.MagicMock()
    launch.launch_kernel(kernel, 1, **launch.NO_SPILLS)
    kernel[(1,)].assert_called_once_with(enable_fp_fusion=False, **expected)
