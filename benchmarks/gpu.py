"""The measurements that only GPU rows have: device time, and `torch.compile` of the reference backend."""

import re
import signal
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import cpseg_fast
from benchmarks import timing
from benchmarks.timing import Call
from cpseg_fast._dispatch.backends import select_backend

COMPILE_TIMEOUT_SECONDS = 60  # of CPU time, because `make gpu-check` suspends jobs
MAX_PROFILED_CALLS = 20


class CompileTimeout(BaseException):
    """Not an Exception, which the compiler would catch."""


def get_backend_name(device: str) -> str:
    return select_backend(torch.empty(0, device=device), core=True)


def compile_reference(function: Call) -> Call | None:
    """Return `function` compiled on the reference backend, or None if compilation fails or times out.

    A reference op may loop over its instances in Python, which the compiler unrolls.
    """

    def raise_timeout(*_: Any) -> None:
        raise CompileTimeout

    torch.compiler.reset()
    compiled = cpseg_fast.use_backend("reference")(torch.compile(function))
    signal.signal(signal.SIGVTALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_VIRTUAL, COMPILE_TIMEOUT_SECONDS)
    try:
        compiled(), compiled()
    except (CompileTimeout, Exception) as error:
        warnings.warn(f"the reference was not compiled: {error!r}", stacklevel=1)
        return None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return compiled


def profile_kernels(function: Call, wall_ms: float, device: str) -> tuple[dict[str, float], float]:
    """Return the milliseconds per call in each kernel and copy, and their number per call.

    On a CPU, ATen operators stand in for kernels.
    """
    activity = ProfilerActivity.CPU if device == "cpu" else ProfilerActivity.CUDA
    device_type = DeviceType.CPU if device == "cpu" else DeviceType.CUDA
    call_count = min(MAX_PROFILED_CALLS, 1 + int(1e3 * timing.ROUND_SECONDS[device] / wall_ms))
    with profile(activities=[activity]) as trace, timing.reserve_machine():
        for _ in range(call_count):
            function()
    events = [event for event in trace.events() if event.device_type == device_type and not event.cpu_parent]
    kernels_ms: dict[str, float] = defaultdict(float)
    for event in events:
        name = re.split(r"[<(]", event.name.replace("(anonymous namespace)", ""))[0].split("::")[-1]
        kernels_ms[name.strip()] += event.time_range.elapsed_us() / call_count / 1e3
    return kernels_ms, len(events) / call_count


def is_eager_baseline(name: str) -> bool:
    """Whether a baseline is PyTorch alone. A "+" in a name joins PyTorch and another library."""
    return name == "reference" or ("torch" in name.lower() and "+" not in name)


def measure_gpu_columns(
    candidate: Call, ms: float, baselines: Mapping[str, Call], baselines_ms: Mapping[str, float], device: str
) -> dict[str, Any]:
    """`ms` and `baselines_ms` are wall times. The eager columns hold the fastest eager baseline's times."""

    def measure_device_ms(name: str) -> float:
        return sum(profile_kernels(baselines[name], baselines_ms[name], device)[0].values())

    eager_names = list(filter(is_eager_baseline, baselines))
    kernels_ms, launch_count = profile_kernels(candidate, ms, device)
    return {
        "backend": get_backend_name(device),
        "device_ms": sum(kernels_ms.values()),
        "kernels_ms": {name: round(kernel_ms, 5) for name, kernel_ms in kernels_ms.items()},
        "launches": launch_count,
        "eager_ms": min((baselines_ms[name] for name in eager_names), default=None),
        "eager_device_ms": min(map(measure_device_ms, eager_names), default=None),
        "compiled_device_ms": measure_device_ms("compiled") if "compiled" in baselines else None,
    }
