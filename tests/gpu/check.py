"""`make gpu-check`: builds, tests and benchmarks on this machine's GPU, with the installed packages only.

Jobs start in the order of --stages and run concurrently. While a benchmark takes a timing, all other jobs
are suspended. results.json and failures.log are rewritten after every job.
"""

import argparse
import json
import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks import report
from tests.gpu.check_jobs import STAGES, list_jobs, make_build_jobs
from tests.gpu.job_runner import ROOT, JobRunner

LOG_TAIL_LINES = 30


class Check:
    """Runs jobs and keeps the files in `options.out` up to date."""

    def __init__(self, options, environment):
        self.options, self.start_time = options, time.monotonic()
        self.runner = JobRunner(options.out, environment, self.start_time + options.seconds)
        self.outcomes, self.failures, self.lock = [], [], threading.Lock()
        self.rows_path = options.out / "rows.jsonl"
        self.rows_path.write_text("")

    def run_job(self, job):
        start_time = time.monotonic()
        status = self.runner.run_job(job)
        tests = [] if status == "NOT STARTED" else read_json_lines(self.runner.get_path(job, ".jsonl"))
        failed = [test for test in tests if test["outcome"] == "failed"]
        outcome = {
            "name": job.name,
            "status": status,
            "seconds": round(time.monotonic() - start_time, 1),
            **{key: sum(test["outcome"] == key for test in tests) for key in ("passed", "skipped")},
            "failed": [test["test"] for test in failed],
        }
        failures = [f"==== {test['test']} ({job.name})\n{test['traceback']}" for test in failed]
        if status in ("FAILED", "TIMEOUT") and not failed:
            lines = self.runner.get_path(job, ".log").read_text(errors="replace").splitlines()
            tail = lines[-LOG_TAIL_LINES:] if status == "FAILED" else lines[-2:]
            failures.append("\n".join([f"==== {job.name}: {status}; its log ends with", *tail]))
        with self.lock:
            self.outcomes.append(outcome)
            self.failures += failures
            self.write_results()
            if status not in ("empty", "NOT STARTED"):
                counts = f"{outcome['passed']:4} passed {len(failed):3} failed"
                print(
                    f"{time.monotonic() - self.start_time:4.0f} s {status:7} {counts}  {job.name}", flush=True
                )
        return status

    def write_results(self):
        device = "cpu" if self.options.rehearse else "cuda"
        results = report.make_results(device, self.options.seed, read_json_lines(self.rows_path))
        results["checks"] = sorted(self.outcomes, key=lambda outcome: outcome["name"])
        files = {
            "results.json": json.dumps(results, indent=1),
            "results.md": report.format_table(results),
            "failures.log": "\n\n".join(self.failures),
        }
        for name, text in files.items():
            temporary = self.options.out / f"{name}.tmp"
            temporary.write_text(text + "\n")
            temporary.replace(self.options.out / name)
        return results

    def run_stages(self):
        options = self.options
        arguments = ["--device", "cpu" if options.rehearse else "cuda", "--seed", options.seed]
        arguments += [f"--rows={self.rows_path}", "--benchmark-quiet", "-k", options.bench]
        jobs = [job for stage in options.stages for job in list_jobs(stage, arguments, options.rehearse)]
        jobs = [job for job in jobs if re.search(options.only, job.name)]
        jobs = [
            job for job in jobs if job.name.startswith("benchmarks/") or re.search(options.tests, job.name)
        ]
        with ThreadPoolExecutor(options.jobs) as pool:
            try:
                if not options.no_build:
                    for stale_module in ROOT.glob("cpseg_fast/_cuda.*.so"):
                        stale_module.unlink()
                    # If only the CUDA build fails, the Triton backend is still checked.
                    cpu_status, _ = pool.map(self.run_job, make_build_jobs())
                    if cpu_status != "passed":
                        return
                list(pool.map(self.run_job, jobs))
            finally:
                self.runner.cancel_jobs()


def read_json_lines(path):
    """Ignore a last line that is still being written."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def parse_options():
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs/gpu-check", help="the output directory")
    parser.add_argument("--seconds", type=float, default=450, help="timeout for the whole run")
    parser.add_argument("--jobs", type=int, default=min(16, len(os.sched_getaffinity(0))), help="job limit")
    parser.add_argument("--seed", type=int, default=int(time.time()) % (1 << 30), help="of benchmark inputs")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES[:-1], help="run in this order")
    parser.add_argument("--only", default="", help="run only the jobs whose names match this regex")
    parser.add_argument("--tests", default="", help="like --only, but leaves all benchmarks selected")
    parser.add_argument("--bench", default="", help="run only the benchmarks that match this -k expression")
    parser.add_argument("--no-build", action="store_true", help="use the native modules that are present")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU; hide optional packages")
    options = parser.parse_args()
    options.out = options.out.resolve()
    return options


def make_environment(rehearse):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    if rehearse:
        paths = filter(None, [str(ROOT / "tests/gpu/bare"), os.environ.get("PYTHONPATH")])
        environment |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(paths)}
    return environment


def main():
    options = parse_options()
    if not options.rehearse and not torch.cuda.is_available():
        return "torch finds no CUDA device; `make gpu-check ARGS=--rehearse` runs the same jobs on the CPU"
    options.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that suspended jobs are killed too
    check = Check(options, make_environment(options.rehearse))
    check.run_stages()

    results, outcomes = check.write_results(), check.outcomes
    passed, skipped = (sum(outcome[key] for outcome in outcomes) for key in ("passed", "skipped"))
    failed = sum(len(outcome["failed"]) for outcome in outcomes)
    print(f"\n{passed} passed, {failed} failed, {skipped} skipped; {len(results['rows'])} benchmark rows")
    print(f"Wrote results.json, results.md and failures.log to {options.out}")
    errors = [
        f"{status}: {'; '.join(names)}"
        for status in ("FAILED", "TIMEOUT", "NOT STARTED")
        if (names := [outcome["name"] for outcome in outcomes if outcome["status"] == status])
    ]
    is_complete = set(options.stages) >= set(STAGES[:-1]) and not (
        options.only or options.tests or options.bench
    )
    if is_complete and not options.rehearse and not errors:
        print(f"Wrote {report.save_results(results)}")
    return "\n".join(errors) or 0


if __name__ == "__main__":
    sys.exit(main())
