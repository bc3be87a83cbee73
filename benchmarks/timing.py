"""Timing and memory measurement. A candidate and its baselines are interleaved, and medians are compared."""

import ctypes
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

type Call = Callable[[], Any]

MIN_ROUND_COUNT, MAX_ROUND_COUNT = 3, 5
MAX_CALLS_PER_ROUND = 300
ROUND_SECONDS = {"cpu": 0.03, "cuda": 0.008}  # each function repeats for about this long in a round
BASELINE_SECONDS = {"cpu": 1.0, "cuda": 0.05}  # a baseline that has used this much skips later rounds
MIN_BASELINE_CALLS = 2
SLOW_CALL_SECONDS = 0.1  # a slower candidate runs once per round
VERY_SLOW_CALL_SECONDS = 1.0  # a slower candidate has only MIN_ROUND_COUNT rounds


def time_call(function: Call) -> float:
    """Return the wall time of one call, in seconds."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def count_calls_per_round(call_seconds: float, device: str) -> int:
    return min(MAX_CALLS_PER_ROUND, 1 + int(ROUND_SECONDS[device] / call_seconds))


def time_interleaved(
    benchmark: Any, candidate: Call, baselines: Mapping[str, Call], device: str
) -> tuple[float, dict[str, float]]:
    """Return the median milliseconds of `candidate` and of each baseline.

    pytest-benchmark times `candidate`; the baselines run in its setup hook, once per round.
    """
    candidate_seconds = time_call(candidate)
    round_count = MAX_ROUND_COUNT if candidate_seconds < VERY_SLOW_CALL_SECONDS else MIN_ROUND_COUNT
    candidate_call_count = max(
        3 if candidate_seconds < SLOW_CALL_SECONDS else 1, count_calls_per_round(candidate_seconds, device)
    )
    # A baseline that is about as slow as the candidate runs in every round.
    budget_seconds = max(BASELINE_SECONDS[device], round_count * candidate_seconds)
    first_seconds = {name: time_call(baseline) for name, baseline in baselines.items()}
    # The calibration call is a sample only if it is too slow to discard.
    samples = {name: [seconds] if seconds > budget_seconds else [] for name, seconds in first_seconds.items()}
    call_indices = iter(range(round_count * candidate_call_count))

    def time_baselines() -> None:
        if next(call_indices) % candidate_call_count == 0:
            for name, baseline in baselines.items():
                if len(samples[name]) < MIN_BASELINE_CALLS or sum(samples[name]) < budget_seconds:
                    call_count = count_calls_per_round(first_seconds[name], device)
                    samples[name] += [time_call(baseline) for _ in range(call_count)]

    benchmark.pedantic(candidate, setup=time_baselines, rounds=round_count * candidate_call_count)
    medians = {name: statistics.median(seconds) * 1e3 for name, seconds in samples.items()}
    return benchmark.stats["median"] * 1e3, medians


def make_synchronous(function: Call, device: str) -> Call:
    """Wrap `function` so that it returns only when the device has finished."""
    return function if device == "cpu" else lambda: (function(), torch.cuda.synchronize())[0]


@contextmanager
def reserve_machine() -> Iterator[None]:
    """Under `make gpu-check`, suspend all other jobs; `tests.gpu.job_runner` defines the protocol."""
    if "CPSEG_TIMING_FD" not in os.environ:
        yield
        return
    descriptor = int(os.environ["CPSEG_TIMING_FD"])
    os.write(descriptor, b"1")
    os.read(descriptor, 1)
    try:
        yield
    finally:
        os.write(descriptor, b"0")


def measure_peak_megabytes(function: Call, device: str) -> float:
    """Return the increase in peak memory on `device` during one call, including its result."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        function()
        return (torch.cuda.max_memory_allocated() - initial_bytes) / 1e6

    def read_kilobytes(field: str) -> int:
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)  # otherwise the call would reuse resident pages
    Path("/proc/self/clear_refs").write_text("5")
    initial_kilobytes = read_kilobytes("VmRSS")
    function()
    return max(0, read_kilobytes("VmHWM") - initial_kilobytes) / 1e3


@cache
def measure_copy_bandwidth(device: str) -> float:
    """Return the bytes read and written per second by a copy that exceeds the caches."""
    size = 1 << 28 if device == "cpu" else 1 << 31  # on a GPU, large enough to amortize the launch
    source = torch.ones(size, dtype=torch.uint8, device=device)
    destination = source.clone()
    copy = make_synchronous(lambda: destination.copy_(source), device)
    with reserve_machine():
        return 2 * size / min(time_call(copy) for _ in range(5))
