"""The process control of `make gpu-check`, on small Python commands."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gpu.check_jobs import list_jobs
from tests.gpu.job_runner import Job, JobRunner

HEARTBEAT = """
import pathlib, sys, time
directory = pathlib.Path(sys.argv[1])
with (directory / "heartbeat").open("wb", buffering=0) as file:
    while not (directory / "stop").exists():
        file.write(b".")
        time.sleep(0.005)
"""
TIMING = """
import os, pathlib, sys, time
from benchmarks.timing import reserve_machine
directory = pathlib.Path(sys.argv[1])
heartbeat = directory / "heartbeat"
while not (heartbeat.exists() and heartbeat.stat().st_size):
    time.sleep(0.01)
with reserve_machine():
    size = heartbeat.stat().st_size
    time.sleep(0.3)
    (directory / "stop").touch()
    assert heartbeat.stat().st_size == size
    if sys.argv[2] == "crash":
        os._exit(1)
"""


def make_python_job(name, source, *arguments):
    return Job(name, [sys.executable, "-c", source, *arguments])


@pytest.mark.parametrize(
    ("ending", "expected"), [pytest.param("exit", "passed", marks=pytest.mark.deep), ("crash", "FAILED")]
)
def test_other_jobs_are_suspended_during_timing_and_then_resumed(tmp_path, ending, expected):
    runner = JobRunner(tmp_path, dict(os.environ), time.monotonic() + 120)
    jobs = make_python_job("other", HEARTBEAT, tmp_path), make_python_job("timing", TIMING, tmp_path, ending)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(runner.run_job, jobs)) == ["passed", expected]


def test_deadline_kills_running_job_and_skips_later_jobs(tmp_path):
    runner = JobRunner(tmp_path, dict(os.environ), time.monotonic() + 1)
    job = make_python_job("sleep", "import time; time.sleep(600)")
    assert [runner.run_job(job), runner.run_job(job)] == ["TIMEOUT", "NOT STARTED"]


@pytest.mark.parametrize("op", ["polar_labels", "polar_iou_loss", "rasterize", "fuse_masks"])
def test_core_stage_tests_and_times_core_ops_on_both_backends(op):
    names = {job.name for job in list_jobs("core", [], rehearse=False)}
    for directory in ("tests/ops", "benchmarks"):
        assert {f"{directory}/test_{op}.py on {backend}" for backend in ("triton", "cuda")} <= names
