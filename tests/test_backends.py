import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cpseg_fast
from cpseg_fast import Polygons, polar_iou_loss, polar_targets, rasterize, rasterize_rle, use_backend
from cpseg_fast._dispatch import backends
from cpseg_fast.ops.common import float64
from tests.generators import make_stars

CPU_TENSOR = torch.zeros(1)


def test_use_backend_nests_and_restores_after_exception():
    with use_backend("reference"):
        with pytest.raises(KeyError), use_backend("cpu"):
            assert backends.select_backend(CPU_TENSOR) == "cpu"
            raise KeyError
        assert backends.select_backend(CPU_TENSOR) == "reference"
        assert ThreadPoolExecutor().submit(backends.select_backend, CPU_TENSOR).result() == "cpu"
    assert backends.select_backend(CPU_TENSOR) == "cpu"


@pytest.mark.parametrize("name", ["triton", "cuda"])
def test_unsupported_device_raises_with_reason(monkeypatch, name):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with use_backend(name):
        polygons = Polygons.from_contours(make_stars(1, (8, 8)))
        assert polygons.areas() > 0
        with pytest.raises(RuntimeError, match=f"the {name} backend needs CUDA tensors"):
            rasterize(polygons, (8, 8))


@pytest.mark.parametrize(
    ("name", "expected"), [("reference", "reference"), ("triton", "cpu"), ("cuda", "cpu")]
)
def test_environment_variable_applies_only_to_supported_devices(monkeypatch, name, expected):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("CPSEG_BACKEND", name)
    assert backends.select_backend(CPU_TENSOR) == expected


def test_unknown_backend_name_raises(monkeypatch):
    with pytest.raises(ValueError, match="backend must be one of"), use_backend("gpu"):
        pass
    monkeypatch.setenv("CPSEG_BACKEND", "gpu")
    with pytest.raises(ValueError, match="CPSEG_BACKEND must be one of"):
        backends.select_backend(CPU_TENSOR)


def test_triton_status_reports_missing_c_compiler(monkeypatch):
    for name in ("TRITON_INTERPRET", "CC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", "")
    assert "install gcc" in cpseg_fast.backend_status()["triton"]


def test_backward_uses_forward_backend():
    pred = torch.rand(2, 4, requires_grad=True)
    loss = polar_iou_loss(pred, torch.rand(2, 4))
    with use_backend("cuda"):
        loss.backward()
    assert pred.grad.any()


def test_compiled_loss_needs_two_graphs_for_all_batch_sizes():
    graphs = []
    torch.compiler.reset()
    loss = torch.compile(
        polar_iou_loss, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for row_count in range(2, 202):
        assert loss(torch.ones(row_count, 8), torch.ones(row_count, 8)) == 0
    assert len(graphs) <= 2


def test_geometry_runs_on_cpu_for_devices_without_float64(monkeypatch):
    # The meta device simulates such a device. Transfers are recorded, and those from meta return zeros.
    destinations, original_to = [], torch.Tensor.to
    monkeypatch.setattr(float64, "get_geometry_device", lambda _: torch.device("cpu"))

    def record_transfer(tensor, target, **options):
        destinations.append(str(target))
        return (
            torch.zeros_like(tensor, device="cpu")
            if tensor.is_meta
            else original_to(tensor, target, **options)
        )

    monkeypatch.setattr(torch.Tensor, "to", record_transfer)
    index = torch.zeros(1, dtype=torch.long, device="meta")
    targets = polar_targets(Polygons.from_contours(make_stars(1, (8, 8))), index, index, 1, (8, 8))
    assert targets.labels.is_meta and targets.distances.is_meta and destinations[0] == "cpu"


def report_total_area(polygons, queue):
    queue.put(sum(rasterize_rle(polygons, (99, 99)).areas().tolist()))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_does_not_deadlock(two_threads):
    polygons = Polygons.from_contours(make_stars(99, (99, 99)))
    context = multiprocessing.get_context("fork")
    queue = context.Queue()
    report_total_area(polygons, queue)
    expected = queue.get()
    context.Process(target=report_total_area, args=(polygons, queue), daemon=True).start()
    assert queue.get(timeout=30) == expected


def test_import_loads_no_optional_dependencies():
    optional_modules = {"triton", "torch._dynamo", "torchvision", "timm", "pycocotools"}
    script = "import sys, cpseg_fast, cpseg_fast.compat.pycocotools; print(*sys.modules)"
    assert not optional_modules & set(
        subprocess.check_output([sys.executable, "-c", script], text=True).split()
    )
