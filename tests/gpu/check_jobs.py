"""The jobs of `make gpu-check`, by stage and in the order in which they start.

A GPU fault breaks its process, so each file runs in its own process, once per backend. Files are found by
pattern: a new op's tests and benchmarks need no entry here.
"""

import re
import shutil
import sys

import torch

from tests.gpu.job_runner import ROOT, Job

STAGES = ("core", "models", "ops", "sanitizer")
GPU_BACKENDS = ("triton", "cuda")
CORE_OPS = ("rasterize", "fuse_masks", "polar_labels", "polar_targets", "polar_iou_loss")
GPU_TEST_PATTERN = r"def test_\w+\([^)]*\b(backend|device)\b|skipif\(\s*not (\w*GPU|torch\.cuda)"
SANITIZED_TRITON_OPS = ("encode_rle", "logits_to_rle", "dynamic_mask_dice_loss")  # besides CORE_OPS
# Slow files, and the number of jobs that their Triton run is split into.
SHARD_COUNTS = {"tests/gpu/test_training.py": 4, "benchmarks/test_models.py": 4}


def get_op_name(path):
    return path.stem.removeprefix("test_")


def get_stage(path):
    if get_op_name(path) in CORE_OPS or re.match("cuda_|raster_|sync_", get_op_name(path)):
        return "core"
    is_op = path.parent.name in ("ops", "structures", "compat") or "triton" in path.stem
    is_op_benchmark = path.parent.name == "benchmarks" and "model" not in path.stem
    return "ops" if is_op or is_op_benchmark else "models"


def get_backends(path):
    """For an op without a .cu file, the `cuda` backend would repeat the Triton kernels."""
    op = get_op_name(path).replace("polar_targets", "polar_labels")
    is_single_op = path.parent.name in ("ops", "benchmarks")
    return GPU_BACKENDS[:1] if is_single_op and not (ROOT / f"csrc/cuda/{op}.cu").exists() else GPU_BACKENDS


def make_build_jobs():
    """Return the jobs that build the CPU module and the CUDA module, each for this machine only."""
    capability = torch.backends.cpu.get_cpu_capability()
    cpu_module = "_cpu_" + {"AVX512": "avx512", "AVX2": "avx2"}.get(capability, "portable")
    architecture = {}
    if torch.cuda.is_available():  # test_cuda_build.py reads the PTX
        architecture["TORCH_CUDA_ARCH_LIST"] = "{}.{}+PTX".format(*torch.cuda.get_device_capability())
    command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace", "--build-temp"]
    return [
        Job(
            f"build {module}",
            [*command, f"build/gpu-check/{module}"],
            architecture | {"CPSEG_MODULES": module},
        )
        for module in (cpu_module, "_cuda")
    ]


def make_pytest_job(path, label, arguments, *, prefix=(), **environment):
    plugins = ["-pno:cacheprovider", "-pno:xdist", "-ptests.gpu.check_plugin"]
    command = [*prefix, sys.executable, "-m", "pytest", path, "-v", "--tb=short", "--durations=5", *plugins]
    return Job(f"{path.relative_to(ROOT)} {label}", [*command, *arguments], environment)


def list_shard_jobs(path, backend, arguments, **environment):
    shard_count = 1 if backend == "cuda" else SHARD_COUNTS.get(str(path.relative_to(ROOT)), 1)
    for shard in (f"{index + 1}/{shard_count}" for index in range(shard_count)):
        label = f"on {backend}" + (f", shard {shard}" if shard_count > 1 else "")
        yield make_pytest_job(path, label, [*arguments, f"--shard={shard}"], **environment)


def list_test_jobs(stage):
    for path in sorted((ROOT / "tests").rglob("test_*.py")):
        if get_stage(path) == stage and re.search(GPU_TEST_PATTERN, path.read_text()):
            # Model tests are marked deep because the interpreter is slow; they are fast on a GPU.
            markers = ["-m", "deep or not deep"] if stage == "models" else []
            for backend in get_backends(path):
                yield from list_shard_jobs(path, backend, [f"--only-backend={backend}", *markers])
    if stage == "ops":
        yield make_pytest_job(ROOT / "tests/gpu/test_cuda_build.py", "on nvcc output", [])


def list_benchmark_jobs(stage, arguments, rehearse):
    """`torch.compile` is slow, so compiled baselines have separate jobs that delay no other result."""
    paths = [path for path in sorted(ROOT.glob("benchmarks/test_*.py")) if get_stage(path) == stage]
    for path in paths:
        # Interpreted kernels would take hours at these sizes, so a rehearsal times the CPU backend.
        for backend in ("cpu",) if rehearse else get_backends(path):
            yield from list_shard_jobs(path, backend, [*arguments, "--compiled=skip"], CPSEG_BACKEND=backend)
    for path in paths:
        if stage != "models" and re.search(r"\b(goal=goal|compile=)", path.read_text()):
            yield make_pytest_job(path, "with torch.compile", [*arguments, "--compiled=only"])


def list_sanitizer_jobs():
    if not shutil.which("compute-sanitizer"):
        sys.exit("--stages sanitizer requires compute-sanitizer on PATH; it is part of the CUDA toolkit")
    for op in CORE_OPS + SANITIZED_TRITON_OPS:
        path = ROOT / f"tests/ops/test_{op}.py"
        for tool in ("memcheck", "racecheck"):
            prefix = ["compute-sanitizer", "--tool", tool, "--error-exitcode", 1, "--print-limit", 10]
            prefix += ["--target-processes", "application-only", "--report-api-errors", "no"]
            prefix += ["--kernel-name-exclude", "kns=at6native"]  # PyTorch's own kernels
            allocator = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if tool == "memcheck" else {}
            for backend in get_backends(path):
                arguments = [f"--only-backend={backend}", "--sanitized"]
                yield make_pytest_job(path, f"on {backend}, {tool}", arguments, prefix=prefix, **allocator)


def list_jobs(stage, benchmark_arguments, rehearse):
    if stage == "sanitizer":
        return list(list_sanitizer_jobs())
    tests, benchmarks = list_test_jobs(stage), list_benchmark_jobs(stage, benchmark_arguments, rehearse)
    return [*benchmarks, *tests] if stage == "core" else [*tests, *benchmarks]
