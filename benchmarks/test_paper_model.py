"""The measurement of `benchmarks.paper_step`, with device times. On a CPU, run that module instead."""

import pytest

from benchmarks.paper_step import make_step_functions

WORKLOAD = "ResNet-50, 4 x 768x1280, eager"


@pytest.fixture(scope="module")
def step_row():
    """Filled by `test_step` for `test_labels_and_losses`: pytest-benchmark times one function per test."""
    return {}


@pytest.fixture
def step_functions(workloads, device):
    if device == "cpu":
        pytest.skip("a step takes about 15 s on a CPU")
    return make_step_functions(workloads)[1:]


def test_step(run_benchmark, step_functions, step_row):
    _, run_step = step_functions
    step_row |= run_benchmark("training step", WORKLOAD, run_step, {}, matches=None, reference=False)


def test_labels_and_losses(run_benchmark, step_functions, step_row):
    def format_fractions(row):
        if not step_row:
            return ""
        wall, device = (row[key] / step_row[key] for key in ("ms", "device_ms"))
        return f"{wall:.1%} of the step's wall time, {device:.1%} of its device time"

    run_losses, _ = step_functions
    run_benchmark("labels and losses", WORKLOAD, run_losses, {}, matches=None, make_note=format_fractions)
