"""A test that takes the `backend` fixture runs once per backend, and puts its inputs on `device`."""

import os
from collections import defaultdict
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings

import cpseg_fast
from cpseg_fast._dispatch.backends import BACKENDS
from tests.gpu import emulation

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton"):
        from tests.gpu.interpreter import accelerate_interpreter

        accelerate_interpreter()

# Divide the cores among the xdist workers, or their OpenMP threads would oversubscribe them.
if worker_count := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    torch.set_num_threads(max(1, torch.get_num_threads() // int(worker_count)))

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def defer_interpreted_cases(items):
    """Mark as deep the Triton cases of each test that exceed its `quick_interpreted_cases`.

    The default is 1 in tests/ops, whose other backends run every case, and unlimited elsewhere. The quick
    cases are taken from the middle, because a list of cases usually starts and ends with extremes.
    """
    cases_by_test = defaultdict(list)
    for item in items:
        is_triton = hasattr(item, "callspec") and item.callspec.params.get("backend") == "triton"
        if is_triton and not item.get_closest_marker("deep"):
            cases_by_test[item.function].append(item)
    for cases in cases_by_test.values():
        default_count = 1 if cases[0].path.parent.name == "ops" else len(cases)
        marker = cases[0].get_closest_marker("quick_interpreted_cases")
        quick_count = marker.args[0] if marker else default_count
        start = max(0, len(cases) - quick_count) // 2
        for item in cases[:start] + cases[start + quick_count :]:
            item.add_marker(pytest.mark.deep)


def get_worker_group(item):
    """Tests of one group run on one xdist worker, so that their shared fixtures are built once."""
    if "trained" in item.fixturenames:
        return "trained"
    return "compiles" if item.path.stem.endswith("_compiles") else f"{item.path.parent.name}-{item.path.stem}"


@pytest.hookimpl(tryfirst=True)  # before deselection by -m
def pytest_collection_modifyitems(items):
    if not GPU:
        defer_interpreted_cases(items)
    if worker_count:
        for item in items:
            item.add_marker(pytest.mark.xdist_group(get_worker_group(item)))


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    if request.param == "cuda" and not GPU:
        emulation.install(monkeypatch)
    if reason := cpseg_fast.backend_status()[request.param]:
        pytest.skip(reason)
    with cpseg_fast.use_backend(request.param):
        yield request.param


@pytest.fixture
def device(backend):
    return torch.device("cuda" if GPU and backend in ("triton", "cuda") else "cpu")


@pytest.fixture(scope="session")
def coco():
    """The `pycocotools.mask` module, which is the oracle for masks."""
    return pytest.importorskip("pycocotools.mask")


@pytest.fixture
def two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)
