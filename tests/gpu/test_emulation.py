"""Fault injection: the emulation must detect each fault that is inserted into the real kernels."""

import re
from contextlib import contextmanager

import pytest

from tests.gpu.emulation import ROOT
from tests.gpu.sandbox import Sandbox

pytestmark = pytest.mark.deep

# A ballot follows this barrier. On a GPU a ballot does not order memory, but in the emulation it does.
UNDETECTABLE_BARRIERS = {
    ("edge_crossings.cuh", 1): pytest.mark.xfail(strict=True, reason="a ballot acts as the barrier")
}
BARRIERS = [
    pytest.param(
        path.relative_to(ROOT / "csrc/cuda"),
        match.span(),
        id=f"{path.name}-{n}",
        marks=UNDETECTABLE_BARRIERS.get((path.name, n), ()),
    )
    for path in sorted((ROOT / "csrc/cuda").rglob("*.cu*"))
    for n, match in enumerate(re.finditer(r"__sync(threads|warp)\(\);", path.read_text()))
]


def run_tests(sandbox):
    result = sandbox.pytest("-x", "tests/gpu/test_cuda_kernels.py", capture_output=True, timeout=600)
    return result.returncode, result.stdout + result.stderr


def make_passing_sandbox(directory, sanitized):
    sandbox = Sandbox(directory, sanitized)
    status, output = run_tests(sandbox)
    assert status == 0, output
    return sandbox


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return make_passing_sandbox(tmp_path_factory.mktemp("plain"), sanitized=False)


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    return make_passing_sandbox(tmp_path_factory.mktemp("sanitized"), sanitized=True)


@contextmanager
def inject_fault(sandbox, name, change):
    path = sandbox.root / "csrc/cuda" / name
    text = path.read_text()
    assert change(text) != text
    path.write_text(change(text))
    try:
        yield
    finally:
        path.write_text(text)


@pytest.mark.parametrize(("name", "span"), BARRIERS)
def test_removed_barrier_is_detected(plain, name, span):
    with inject_fault(plain, name, lambda text: text[: span[0]] + text[span[1] :]):
        status, output = run_tests(plain)
    assert status != 0 and re.search("1 failed|Segmentation fault", output), output


# The sandbox, the file, the original and the faulty text, and the expected report.
FAULTS = {
    "divergent barrier": (
        "plain",
        "geometry/polar_encoder.cuh",
        "    __syncthreads();",
        "if (get_warp_index()) __syncthreads();",
        "different barriers",
    ),
    "divergent warp": (
        "plain",
        "raster/rle_encoder.cuh",
        "while (ballot(top < height))",
        "while (top < height)",
        "lanes of a warp wait at different",
    ),
    "uninitialized workspace": (
        "plain",
        "geometry/positive_set.cuh",
        "image_counts[i] = 0;",
        ";",
        "1 failed|Segmentation",
    ),
    "store past global memory": (
        "sanitized",
        "geometry/assignment.cuh",
        "if (get_lane_index() == 0) assignment.states[n] =",
        "assignment.states[n + 1].has_positive = false; assignment.states[n] =",
        "heap-buffer-overflow",
    ),
    "store past shared memory": (
        "sanitized",
        "raster/dense_rasterizer.cuh",
        "kWarpSize < column_count",
        "kWarpSize < column_count + 64",
        "out of bounds",
    ),
    "misaligned store": (
        "sanitized",
        "raster/dense_rasterizer.cuh",
        "minimum(int(-reinterpret_cast<uintptr_t>(row) % kVectorBytes), length)",
        "0",
        "misaligned",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_injected_fault_is_detected(request, fault):
    kind, name, original, faulty, report = FAULTS[fault]
    sandbox = request.getfixturevalue(kind)
    with inject_fault(sandbox, name, lambda text: text.replace(original, faulty)):
        status, output = run_tests(sandbox)
    assert status != 0 and re.search(report, output), output
