"""The `run_benchmark` fixture, which every benchmark calls, and the table that ends a run."""

import json
import secrets
from pathlib import Path

import pytest
import torch

import cpseg_fast
from benchmarks import gpu, report, tables, timing
from benchmarks.workloads import Workloads

ROWS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=("cpu", "cuda"))
    parser.addoption("--seed", type=int, default=secrets.randbelow(1 << 30), help="default: random")
    parser.addoption("--annotations", type=Path, help="a COCO file whose polygons replace generated ones")
    parser.addoption("--save", action="store_true", help="merge each row into the saved results and the docs")
    parser.addoption("--resume", action="store_true", help="skip the cases that the saved results have")
    parser.addoption("--rows", type=Path, help="append each row to this file, with the GPU columns")
    parser.addoption("--alone", action="store_true", help="skip all baselines, for kernel tuning")
    parser.addoption("--goals", action="store_true", help="run only the cases with a goal; fail on a miss")
    parser.addoption(
        "--compiled",
        default="include",
        choices=("include", "skip", "only"),
        help="on a GPU: include or skip the torch.compile baselines, or run only the cases that have one",
    )


def pytest_configure(config):
    config.stash[ROWS] = []
    if config.getoption("save") and (config.getoption("alone") or config.getoption("annotations")):
        raise pytest.UsageError(
            "--save requires baselines and generated inputs: omit --alone and --annotations"
        )


def pytest_collection_modifyitems(config, items):
    if config.getoption("goals"):
        items[:] = [item for item in items if hasattr(item, "callspec") and item.callspec.params.get("goal")]
    if config.getoption("resume"):
        saved_cases = {row["case"] for row in report.read_saved_rows(config.getoption("device"))}
        items[:] = [item for item in items if item.nodeid not in saved_cases]


@pytest.fixture
def device(pytestconfig):
    yield pytestconfig.getoption("device")
    torch.cuda.empty_cache()  # the jobs of `make gpu-check` share the GPU's memory


@pytest.fixture
def workloads(pytestconfig, device):
    return Workloads(pytestconfig.getoption("seed"), pytestconfig.getoption("annotations"), device)


@pytest.fixture
def run_benchmark(benchmark, request, pytestconfig, device):
    get_option = pytestconfig.getoption
    has_gpu_columns = device != "cpu" or get_option("rows")

    def prepare_baselines(candidate, baselines, matches, reference, compile):
        """Check the results of `baselines`, add the reference's variants, and warm up all of them."""
        compile = compile and has_gpu_columns and get_option("compiled") != "skip"
        if get_option("compiled") == "only" and not compile:
            pytest.skip("has no torch.compile baseline")
        result = timing.make_synchronous(candidate, device)()
        if get_option("alone"):
            return {}
        for name, baseline in baselines.items():
            assert matches(result, baseline()), f"the result of baseline {name!r} differs"
        del result
        baselines = dict(baselines)
        if reference and not get_option("goals"):
            baselines["reference"] = cpseg_fast.use_backend("reference")(candidate)
            if device != "cpu":
                baselines["reference"]()
        if compile and (compiled := gpu.compile_reference(candidate)):
            baselines["compiled"] = compiled
        return {name: timing.make_synchronous(baseline, device) for name, baseline in baselines.items()}

    def run(
        op,
        workload,
        candidate,
        baselines,
        *,
        matches,
        goal=None,
        min_bytes=None,
        reference=True,
        compile=False,
        make_note=None,
    ):
        """Time `candidate()` against `baselines`, and record and return the row.

        Args:
            op: The name of the benchmarked call.
            workload: A description of the input.
            candidate: The call into this library.
            baselines: Calls that compute the same result, by name.
            matches: `matches(candidate(), baseline())` must be true for every baseline.
            goal: The minimum speedup over the fastest baseline on a CPU.
            min_bytes: The number of bytes that any implementation must read and write.
            reference: Whether to time `candidate` on the reference backend too.
            compile: Whether to time `torch.compile` of the reference on a GPU. Implied by `goal`.
            make_note: Takes the row and returns the text of its note column.
        """
        baselines = prepare_baselines(
            candidate, baselines, matches, reference, compile or (goal and reference)
        )
        candidate = timing.make_synchronous(candidate, device)
        if device != "cpu":  # the first calls compile kernels and record graphs
            candidate()
        benchmark.group = op
        with timing.reserve_machine():
            ms, baselines_ms = timing.time_interleaved(benchmark, candidate, baselines, device)
        row = (
            gpu.measure_gpu_columns(candidate, ms, baselines, baselines_ms, device) if has_gpu_columns else {}
        )
        row = {
            "case": request.node.nodeid,
            "seed": get_option("seed"),
            "op": op,
            "workload": workload,
            "ms": ms,
            "reference_ms": baselines_ms.pop("reference", None),
            "compiled_ms": baselines_ms.pop("compiled", None),
            "baselines_ms": baselines_ms,
            "goal": goal if device == "cpu" else None,
            "bandwidth_bound_ms": min_bytes and 1e3 * min_bytes / timing.measure_copy_bandwidth(device),
            "peak_mb": timing.measure_peak_megabytes(candidate, device),
        } | row
        if make_note:
            row["note"] = make_note(row)
        if rows_path := get_option("rows"):
            with rows_path.open("a") as file:
                file.write(json.dumps(row) + "\n")
        benchmark.extra_info.update(row)
        pytestconfig.stash[ROWS].append(row)
        if get_option("save"):  # at once, so that an interrupted run keeps its rows
            report.merge_row(device, row)
        if get_option("goals") and row["goal"] and baselines:
            speedup = tables.compute_speedup(row)
            assert speedup >= goal, f"{op} is {speedup:.1f}x its fastest baseline; the goal is {goal}x"
        return row

    return run


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if rows := config.stash[ROWS]:
        results = report.make_results(config.getoption("device"), config.getoption("seed"), rows)
        terminalreporter.section("speedup over the fastest baseline")
        summarize = config.get_verbosity() <= 0 and "device_ms" not in rows[0]
        terminalreporter.write_line(report.format_table(results, summarize=summarize))
        if config.getoption("save"):
            report.write_docs()
            terminalreporter.write_line(f"Wrote {report.get_results_path(results['hardware'])} and the docs")
