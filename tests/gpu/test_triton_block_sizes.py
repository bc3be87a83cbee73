"""Results with the block sizes of a GPU, which are smaller than the interpreter's and run in any order."""

from importlib import import_module

import pytest
import torch

import cpseg_fast
from cpseg_fast import Polygons, reference
from tests.assertions import assert_same_rle
from tests.generators import (
    make_blobs,
    make_degenerate_segmentations,
    make_rectangle,
    make_stars,
)

pytest.importorskip("triton")

from tests.gpu.triton_compiler import use_gpu_block_sizes

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)
DEEP_WITHOUT_GPU = () if torch.cuda.is_available() else pytest.mark.deep


@pytest.fixture(params=[pytest.param("forward", marks=DEEP_WITHOUT_GPU), "reverse"])
def gpu_schedule(request, device, monkeypatch):
    """GPU block sizes. A GPU runs programs in any order, so the interpreter runs them in both directions."""
    if request.param == "reverse":
        if device.type != "cpu":
            pytest.skip("only the interpreter's program order can be set")
        builder = import_module("triton.runtime.interpreter").interpreter_builder
        set_grid_index = builder.set_grid_idx

        def set_reversed_grid_index(*index):
            set_grid_index(*(size - 1 - i for size, i in zip(builder.grid_dim, index, strict=True)))

        monkeypatch.setattr(builder, "set_grid_idx", set_reversed_grid_index)
    with use_gpu_block_sizes():
        yield


def assert_same_targets(actual, expected):
    for name in ("labels", "valid", "index", "instance", "origins"):
        assert torch.equal(getattr(actual, name).cpu(), getattr(expected, name)), name
    torch.testing.assert_close(actual.distances.cpu(), expected.distances)
    torch.testing.assert_close(actual.centerness.cpu(), expected.centerness)


def make_complex_polygons(size):
    """Three instances: one with several parts, one with a hole and one with more vertices than a block."""
    ring = torch.zeros(1, *size, dtype=torch.bool)
    ring[0, 3:-3, -40:-2], ring[0, 9:-9, -30:-9] = True, False
    long_contour = Polygons.from_contours(make_stars(1, size, points=150))
    return Polygons.cat(
        [Polygons.from_coco(make_degenerate_segmentations(1, size)), Polygons.from_masks(ring), long_contour]
    )


@pytest.mark.parametrize("size", [(70, 48), pytest.param((30, 531), marks=DEEP_WITHOUT_GPU)])
def test_masks_match_reference(gpu_schedule, device, size):
    polygons, labels, semantic = make_complex_polygons(size), torch.tensor([1, 0, 1]), torch.randn(2, 5, 9)
    inputs = polygons.to(device), labels.to(device), semantic.to(device)
    masks, fused = reference.rasterize(polygons, size), reference.fuse_masks(polygons, labels, semantic, size)
    assert torch.equal(cpseg_fast.rasterize(inputs[0], size).cpu(), masks)
    assert torch.equal(cpseg_fast.fuse_masks(*inputs, size).cpu(), fused)
    assert_same_rle(cpseg_fast.rasterize_rle(inputs[0], size), reference.encode_rle(masks))
    assert_same_rle(cpseg_fast.fuse_masks_rle(*inputs, size), reference.encode_rle(fused))


def test_polar_targets_match_reference(gpu_schedule, device):
    """Equal and nested boxes compete for locations. There is also a crowd, and boxes with no location."""
    boxes = [(2, 2, 30, 30), (10, 10, 22, 22), (2, 2, 30, 30), (1, 1, 2, 2), (30, 0, 90, 99), (1, 1, 2, 3)]
    polygons = Polygons.from_coco([[make_rectangle(*box)] for box in boxes])
    polygons = Polygons.cat([polygons, Polygons.from_contours(make_stars(1, (96, 128), points=140))])
    tensors = torch.arange(7), torch.tensor([1, 1, 1, 1, 1, 1, 0])
    crowd = torch.arange(7) == 4
    options = {"strides": (4, 16), "size_bounds": (40,), "radius": 1.0, "ensure_positive": True}
    expected = reference.polar_targets(polygons, *tensors, 2, (96, 128), crowd=crowd, **options)
    inputs = (item.to(device) for item in (polygons, *tensors))
    assert_same_targets(
        cpseg_fast.polar_targets(*inputs, 2, (96, 128), crowd=crowd.to(device), **options), expected
    )


def test_polar_iou_loss_matches_reference(gpu_schedule, device):
    pred, target, weight = torch.rand(50, 72).requires_grad_(), torch.rand(50, 72), torch.rand(50)
    expected = reference.polar_iou_loss(pred, target, weight)
    loss = cpseg_fast.polar_iou_loss(pred.to(device), target.to(device), weight.to(device)).cpu()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, pred), torch.autograd.grad(expected, pred))


def test_rle_ops_match_reference(gpu_schedule, device):
    masks, logits, scores = make_blobs(3, (70, 24)), torch.randn(2, 20, 9), torch.rand(3)
    masks[0] = torch.rand(70, 24) < 0.5
    expected = reference.encode_rle(masks)
    runs = cpseg_fast.encode_rle(masks.to(device))
    assert_same_rle(runs, expected)
    assert_same_rle(
        cpseg_fast.logits_to_rle(logits.to(device), (70, 24)), reference.logits_to_rle(logits, (70, 24))
    )
    assert torch.equal(cpseg_fast.mask_iou(runs, runs[1:]).cpu(), reference.mask_iou(expected, expected[1:]))
    kept = cpseg_fast.mask_nms(runs, scores.to(device), iou_threshold=0.2)
    assert torch.equal(kept.cpu(), reference.mask_nms(expected, scores, iou_threshold=0.2))


@pytest.mark.quick_interpreted_cases(0)
def test_instances_and_locations_exceed_scan_size(device):
    corners = torch.randint(0, 180, (1100, 2)) * 4 + 0.5
    sides = torch.where(torch.arange(1100) % 100 == 99, 1, 3)[:, None]  # a side of 1 contains no location
    polygons = Polygons.from_coco(
        [[make_rectangle(*box)] for box in torch.cat([corners, corners + sides], 1).tolist()]
    )
    tensors = torch.randint(0, 9, (1100,)), torch.randint(0, 20, (1100,))
    options = {"strides": (4,), "size_bounds": (), "radius": 0.5, "rays": 4, "ensure_positive": True}
    with cpseg_fast.use_backend("cpu"):
        expected = cpseg_fast.polar_targets(polygons, *tensors, 20, (720, 720), **options)
    inputs = (item.to(device) for item in (polygons, *tensors))
    assert_same_targets(cpseg_fast.polar_targets(*inputs, 20, (720, 720), **options), expected)


@pytest.mark.deep
def test_partial_sums_exceed_scan_size(device):
    pred, target = torch.rand(2, 17000, 4)
    with use_gpu_block_sizes():
        loss = cpseg_fast.polar_iou_loss(pred.to(device), target.to(device))
    torch.testing.assert_close(loss.cpu(), reference.polar_iou_loss(pred, target))
