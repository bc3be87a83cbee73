"""Records the launches that ops make, and compiles them for GPU targets without a GPU.

A process that interprets Triton cannot compile it, so `compile_launches` uses a worker process. There each
launch goes through Triton's specialization and compiler, and then the target's assembler.
"""

import inspect
import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, KernelInterface, create_function_from_signature

import cpseg_fast
from cpseg_fast.kernels.common import launch as launch_module

TARGETS = {
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_120": GPUTarget("cuda", 120, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


@dataclass(frozen=True)
class Pointer:
    """A picklable substitute for a tensor, with the attributes that Triton specializes on."""

    dtype: torch.dtype
    misalignment: int

    def data_ptr(self):
        return 256 + self.misalignment


@dataclass(frozen=True)
class Launch:
    module: str
    name: str
    arguments: dict  # by parameter name, with launch options such as num_warps

    @property
    def kernel(self):
        return getattr(import_module(self.module), self.name)

    def __str__(self):
        arguments = (
            f"{name}={getattr(value, 'dtype', value)}"
            for name, value in self.arguments.items()
            if not isinstance(value, tuple)
        )
        return f"{self.module}.{self.name}({', '.join(arguments)})"

    def get_variant_key(self):
        """Return a key that is equal for launches that use the same compiled kernel."""
        _, specialization, options = get_binder(self.kernel)(**self.arguments)
        return repr((self.module, self.name, specialization, options))

    def replace_integers(self, value):
        """Return a copy with each run-time integer set to `value`. Triton may specialize 1 as a constant."""
        parameters = inspect.signature(self.kernel.fn).parameters
        replacements = {
            name: _map_leaves(argument, int, lambda _: value)
            for name, argument in self.arguments.items()
            if name in parameters and "constexpr" not in str(parameters[name].annotation)
        }
        return replace(self, arguments=self.arguments | replacements)


@dataclass(frozen=True)
class CompileReport:
    """One launch compiled for one target. The PTX and the resource usage are None on AMD targets."""

    launch: Launch
    target: str
    ptx: str | None = None
    registers: int | None = None
    local_bytes: int | None = None  # register spills and local arrays


@cache
def get_binder(kernel):
    """Return Triton's function from arguments to (bound arguments, specialization, options)."""
    if not isinstance(kernel, JITFunction):
        kernel = JITFunction(kernel.fn, **kernel.kwargs)
    return create_function_from_signature(kernel.signature, kernel.params, make_backend(TARGETS["sm_90"]))


def _map_leaves(value, leaf_type, function):
    if isinstance(value, tuple):
        items = [_map_leaves(item, leaf_type, function) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return function(value) if isinstance(value, leaf_type) and not isinstance(value, bool) else value


def _make_pointer(tensor):
    return Pointer(tensor.dtype, tensor.data_ptr() % 16)


@contextmanager
def record_launches(run=True):
    """Yield a list that collects each launch, with GPU block sizes. Kernels execute only if `run` is set."""
    launches, get_launcher = [], KernelInterface.__getitem__

    def get_recording_launcher(kernel, grid):
        def record_launch(*args, **kwargs):
            arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            arguments = {
                name: _map_leaves(value, torch.Tensor, _make_pointer) for name, value in arguments.items()
            }
            launches.append(Launch(kernel.fn.__module__, kernel.fn.__name__, arguments))
            return get_launcher(kernel, grid)(*args, **kwargs) if run else None

        return record_launch

    with mock.patch.object(KernelInterface, "__getitem__", get_recording_launcher), use_gpu_block_sizes():
        yield launches


def use_gpu_block_sizes():
    return mock.patch.object(launch_module, "use_interpreter_block_sizes", False)


def deduplicate_launches(launches):
    return list({launch.get_variant_key(): launch for launch in launches}.values())


@cache
def record_example(name, all_cases=False):
    """Return the distinct launches of the first case of the example `name`, or of all its cases."""
    function, cases = import_module("tests.gpu.triton_examples").EXAMPLES[name]
    with cpseg_fast.use_backend("triton"), record_launches() as launches:
        for case in cases if all_cases else cases[:1]:
            function(**case)
    assert launches, f"the example {name} launches no kernel"
    return deduplicate_launches(launches)


def compile_examples(names, targets=("sm_90",)):
    """Return a `CompileReport` for each target and each launch of the named examples' first cases."""
    launches = deduplicate_launches(launch for name in names for launch in record_example(name))
    return compile_launches(launches, targets)


@cache
def _get_executor():
    return ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))


def compile_launches(launches, targets=("sm_90",)):
    """Return a `CompileReport` for each launch and target."""
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):  # the first submission starts the worker
        futures = [
            _get_executor().submit(_compile_launch, launch, target)
            for launch in launches
            for target in targets
        ]
    try:
        return [future.result() for future in futures]
    except BrokenExecutor as error:
        _get_executor.cache_clear()
        error.add_note(f"the compiler crashed on one of {[launch.name for launch in launches]}")
        raise


def _compile_launch(launch, target):
    driver = SimpleNamespace(
        get_current_device=lambda: target,  # Triton caches the target and the compiled kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: TARGETS[target],
    )
    triton.runtime.driver.set_active(driver)
    arguments, is_amd = dict(launch.arguments), TARGETS[target].backend == "hip"
    if is_amd:
        launch_module.remove_nvidia_options(arguments)
    try:
        compiled = launch.kernel.run(grid=(1,), warmup=True, **arguments)
    except Exception as error:  # Triton's exceptions do not all survive pickling
        raise RuntimeError(f"cannot compile {launch} for {target}") from error
    if is_amd:
        return CompileReport(launch, target)
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = dict(re.findall(r"([A-Z]+):(\d+)", subprocess.check_output(command, text=True)))
    local_bytes = int(usage["STACK"]) + int(usage["LOCAL"])
    return CompileReport(launch, target, compiled.asm["ptx"], int(usage["REG"]), local_bytes)


def has_fusable_arithmetic(ptx):
    """Return whether `ptx` has a fused multiply-add, or arithmetic that ptxas may fuse (no rounding mode)."""
    return bool(re.search(r"\b(fma|mad)\.\S*f(32|64)|\b(mul|add|sub)\.f(32|64)", ptx))
