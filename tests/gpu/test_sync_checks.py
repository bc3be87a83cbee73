"""The checks for launches and synchronizations must detect each kind of them."""

import sys

import pytest
import torch

import cpseg_fast
from cpseg_fast import reference
from tests.assertions import assert_same_rle
from tests.generators import make_stars
from tests.gpu.launch_counter import count_launches
from tests.gpu.sync_checks import assert_no_host_sync

pytestmark = pytest.mark.parametrize("backend", ["triton", "cuda"], indirect=True)

SIZE = (16, 16)
HOST_READS = {"item": lambda x: x.sum().item(), "tolist": lambda x: x.tolist(), "mask": lambda x: x[x > 0]}
BLOCKING_CALLS = HOST_READS | {"upload": lambda x: x.new_tensor([1, 2])}


def inject_into_rasterize(monkeypatch, function):
    """Calls `function` on the op's input from within the registered op."""
    module = sys.modules[cpseg_fast.rasterize.__module__]
    allocate_canvas = module.allocate_canvas
    monkeypatch.setattr(
        module, "allocate_canvas", lambda like, *rest: (function(like), allocate_canvas(like, *rest))[1]
    )


@pytest.mark.parametrize("name", BLOCKING_CALLS)
def test_blocking_call_in_op_is_detected(device, monkeypatch, name):
    contours = make_stars(2, SIZE).to(device)
    assert_no_host_sync(lambda x: cpseg_fast.rasterize(x, SIZE), contours)
    inject_into_rasterize(monkeypatch, BLOCKING_CALLS[name])
    with pytest.raises((RuntimeError, AssertionError), match=r"(?i)meta|upload"):
        assert_no_host_sync(lambda x: cpseg_fast.rasterize(x, SIZE), contours)


@pytest.mark.parametrize("name", HOST_READS)
def test_extra_synchronization_exceeds_budget(device, monkeypatch, name):
    contours = make_stars(1, SIZE).to(device)
    inject_into_rasterize(monkeypatch, HOST_READS[name])
    with count_launches() as counts:
        cpseg_fast.rasterize(contours, SIZE)
    with pytest.raises(AssertionError, match="1 synchronizations"):
        counts.assert_within(launches=9, syncs=0)


def test_extra_launch_exceeds_budget(device, monkeypatch):
    contours = make_stars(1, SIZE).to(device)
    cpseg_fast.rasterize(contours, SIZE)
    inject_into_rasterize(monkeypatch, torch.neg)
    with count_launches() as counts:
        cpseg_fast.rasterize(contours, SIZE)
    with pytest.raises(AssertionError, match="2 launches"):
        counts.assert_within(launches=1, syncs=0)


def test_ops_run_on_input_device_when_another_is_current(device):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    contours = make_stars(3, SIZE)
    rle = cpseg_fast.rasterize_rle(contours.to("cuda:1"), SIZE)
    assert rle.device.index == 1 and torch.cuda.current_device() == 0
    assert_same_rle(rle, reference.rasterize_rle(contours, SIZE))
