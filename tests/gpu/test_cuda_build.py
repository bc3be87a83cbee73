"""Properties of the compiled CUDA kernels, and the messages of a failed build."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.gpu.emulation import ROOT


def run_cuobjdump(option):
    if not (module := find_spec("cpseg_fast._cuda")):
        pytest.skip("the CUDA kernels were not built")
    tool = shutil.which("cuobjdump") or pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    return subprocess.check_output([tool, option, module.origin], text=True)


def get_kernel_ptx(*names):
    kernels = [
        text
        for text in run_cuobjdump("--dump-ptx").split(".entry ")[1:]
        if re.match(rf"\w*({'|'.join(names)})", text)
    ]
    if not kernels and os.environ.get("TORCH_CUDA_ARCH_LIST"):
        pytest.skip("TORCH_CUDA_ARCH_LIST asks for no PTX")
    assert kernels
    return kernels


def test_kernels_use_no_local_memory():
    usage = re.findall(
        r"Function (\w+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)",
        run_cuobjdump("--dump-resource-usage"),
    )
    sources = "".join(path.read_text() for path in (ROOT / "csrc/cuda").rglob("*.cu*"))
    defined = re.findall(r"__global__ void __launch_bounds__\(.*?\)\s+(\w+)", sources)
    assert len(defined) == sources.count("__global__")
    assert all(any(name in mangled for mangled, _, _ in usage) for name in defined)
    assert [entry for entry in usage if entry[1:] != ("0", "0")] == []


def test_fill_and_sampling_rules_round_every_product():
    """ptxas may fuse a product that names no rounding mode, and never one that does."""
    for text in get_kernel_ptx("rasterize_dense_kernel", "outline_rle_kernel"):
        assert "mul.rn.f64" in text
        assert not re.findall(r"\b(?:fma|mad)\.\S*f(?:32|64)|\b(?:mul|add|sub)\.f(?:32|64)", text)


def test_dense_masks_are_stored_16_bytes_at_a_time():
    for text in get_kernel_ptx("rasterize_dense_kernel"):
        assert set(re.findall(r"st\.global\.(v\d\.)?[ub](\d+)", text)) == {("v4.", "32"), ("", "8")}


@pytest.fixture
def run_build(tmp_path):
    """Runs setup.py with an nvcc that always fails, and a g++ that does nothing and succeeds."""
    nvcc = tmp_path / "nvcc"
    nvcc.write_text('#!/bin/sh\necho "unsupported GNU version: $@"\nexit 1\n')
    nvcc.chmod(0o755)

    def run_setup(**settings):
        command = [sys.executable, "setup.py", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("CPSEG_", "TORCH_CUDA_"))}
        environment = inherited | {"PATH": f"{tmp_path}:{inherited['PATH']}", "CXX": "true"} | settings
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        return result.returncode, result.stdout + result.stderr

    return run_setup


def test_nvcc_failure_suggests_working_option(run_build):
    status, output = run_build()
    assert status and "unsupported GNU version" in output and "CPSEG_CUDA=0 pip install" in output
    assert re.findall(r",code=(\w+)", output)[:4] == ["sm_75", "sm_80", "sm_90", "compute_90"]
    assert run_build(CPSEG_CUDA="0")[0] == 0


def test_host_compiler_failure_is_not_attributed_to_nvcc(run_build):
    status, output = run_build(CXX="false")
    assert status and "C++ kernels could not be built" in output and "CPSEG_CUDA=0" not in output


def test_architecture_list_selects_targets(run_build):
    _, output = run_build(TORCH_CUDA_ARCH_LIST="7.5;9.0a 12.0+PTX")
    assert set(re.findall(r",code=(\w+)", output)) == {"sm_75", "sm_90a", "sm_120", "compute_120"}
    status, output = run_build(TORCH_CUDA_ARCH_LIST="sm_80")
    assert status and "TORCH_CUDA_ARCH_LIST must be like" in output
