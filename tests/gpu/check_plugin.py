"""The pytest plugin of `make gpu-check`: selects one backend's tests and records each outcome at once.

pytest prints tracebacks when a session ends, which a job that crashes or times out never reaches.
"""

import json
import os
from pathlib import Path

import pytest
import torch

from cpseg_fast._dispatch.backends import BACKENDS


def pytest_addoption(parser):
    parser.addoption("--only-backend", help="run only the tests that exercise this backend")
    parser.addoption("--shard", default="1/1", help="I/N: run the I-th of N consecutive groups of tests")
    parser.addoption("--sanitized", action="store_true", help="one case per test, and no graph capture")


def uses_backend(item, backend):
    """A test without a backend parameter counts as Triton's if it takes `device` or may need a GPU."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if backends := [value for value in parameters if isinstance(value, str) and value in BACKENDS]:
        return backend in backends
    return backend == "triton" and ("device" in item.fixturenames or bool(item.get_closest_marker("skipif")))


@pytest.hookimpl(trylast=True)  # after deselection by -k and -m
def pytest_collection_modifyitems(config, items):
    if backend := config.getoption("only_backend"):
        items[:] = [item for item in items if uses_backend(item, backend)]
    if config.getoption("sanitized"):
        items[:] = {item.originalname: item for item in items}.values()
    shard, shard_count = map(int, config.getoption("shard").split("/"))
    items[:] = items[len(items) * (shard - 1) // shard_count : len(items) * shard // shard_count]


@pytest.fixture(autouse=True)
def skip_graph_capture(pytestconfig, monkeypatch):
    """Capture requires the caching allocator, which would hide out-of-bounds accesses from memcheck."""
    if pytestconfig.getoption("sanitized"):
        monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: pytest.skip("captures a CUDA graph"))


def record_outcome(report):
    entry = {"test": report.nodeid, "outcome": report.outcome, "traceback": report.longreprtext}
    with Path(os.environ["CPSEG_TEST_REPORT"]).open("a") as file:
        print(json.dumps(entry), file=file)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        record_outcome(report)


def pytest_collectreport(report):
    if report.failed:
        record_outcome(report)
