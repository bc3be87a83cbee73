"""Edge cases that are specific to the Triton kernels: unchecked indices, rounding and very large sizes."""

import math
from importlib import import_module

import pytest
import torch

import cpseg_fast
from cpseg_fast import Polygons, reference
from cpseg_fast._dispatch.backends import get_kernels
from cpseg_fast.ops.common.sampling import Sampling
from cpseg_fast.structures.rle import make_rle
from tests.assertions import assert_same_rle
from tests.generators import (
    make_rectangle,
    make_stars,
)

pytest.importorskip("triton")


pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)

INVALID_INDICES = [-1, -(1 << 40), 1 << 40]


@pytest.mark.parametrize("width", [48, 45, 3])
def test_rasterize_writes_exactly_its_output(device, width):
    polygons = Polygons.from_contours(make_stars(3, (70, width)))
    padded = torch.full((5, 70, width), 7, dtype=torch.uint8, device=device)
    get_kernels("triton").rasterize(polygons.to(device), padded[1:4].view(torch.bool))
    assert torch.equal(padded[1:4].cpu(), reference.rasterize(polygons, (70, width)).byte())
    assert (padded[::4] == 7).all()


@pytest.mark.quick_interpreted_cases(0)
def test_sparse_logits_match_reference_at_any_scale(device):
    """The kernel samples only rows near a cell that exceeds the threshold."""
    logits = torch.where(torch.rand(6, 40, 7) < 0.04, 1e6, -1e-6)
    logits[0, 0, 0] = logits[1, -1, -1] = 1
    for scale in (1 / 3, 0.01, 1, 2.7, 1e-6):
        expected = reference.logits_to_rle(logits, (150, 20), scale=(scale, 0.4))
        assert_same_rle(cpseg_fast.logits_to_rle(logits.to(device), (150, 20), scale=(scale, 0.4)), expected)


def test_mask_nms_with_several_launches(device, monkeypatch):
    monkeypatch.setattr(import_module("cpseg_fast.kernels.mask_nms"), "MAX_PAIRS_PER_LAUNCH", 100)
    masks, scores = reference.rasterize_rle(make_stars(40, (20, 20)), (20, 20)), torch.rand(40)
    kept = cpseg_fast.mask_nms(masks.to(device), scores.to(device), iou_threshold=0.1)
    assert torch.equal(kept.cpu(), reference.mask_nms(masks, scores, iou_threshold=0.1))


def test_out_of_range_instance_has_minimum_distances(device):
    polygons = Polygons.from_coco([[make_rectangle(0, 0, 8, 8)]]).to(device)
    instance = torch.tensor([0, 1, *INVALID_INDICES], device=device)
    distances, offsets = torch.full((2, 5, 4), math.nan, device=device)
    origins = torch.full((5, 2), 4.0, dtype=torch.float64, device=device)
    get_kernels("triton").polar_encode(polygons, origins, instance, distances, offsets)
    torch.testing.assert_close(distances[0].cpu(), torch.full((4,), math.sqrt(32)))
    assert (distances[1:] == 1e-6).all() and (offsets[1:] == 0).all()


def test_out_of_range_image_or_label_has_no_positives(device, monkeypatch):
    monkeypatch.setattr(import_module("cpseg_fast.ops.polar_labels"), "_check_indices", lambda *_: None)
    polygons = Polygons.from_coco([[make_rectangle(0, 0, 30, 30)]] * 7).to(device)
    labels, images = torch.tensor([[0, 0, 0, 0, 0, -2, 5], [2, 2, *INVALID_INDICES, 0, 1]], device=device)
    crowd = torch.arange(7, device=device) == 1
    targets = cpseg_fast.polar_targets(
        polygons, labels, images, 2, (32, 32), crowd=crowd, ensure_positive=True
    )
    assert targets.instance[targets.valid].tolist() == [6] * 9
    assert targets.labels[0].unique().tolist() == [-1] and targets.labels[1].unique().tolist() == [-1, 5]


@pytest.mark.parametrize("min_size", [0.0, 99.0])
def test_out_of_range_label_gives_empty_mask(device, min_size):
    polygons = Polygons.from_coco([[make_rectangle(0, 0, 3, 3)]] * 5).to(device)
    labels, semantic = (
        torch.tensor([1, 2, *INVALID_INDICES], device=device),
        torch.ones(2, 2, 2, device=device),
    )
    arguments = polygons, labels, semantic, Sampling(0.5, 0.5, 0.0), min_size
    masks = torch.ones(5, 4, 4, dtype=torch.bool, device=device)
    get_kernels("triton").fuse_masks(*arguments, masks)
    assert masks.sum((1, 2)).tolist() == [9, 0, 0, 0, 0]
    assert torch.equal(
        make_rle(get_kernels("triton").fuse_masks_rle(*arguments, (4, 4)), (4, 4)).decode(), masks
    )


def test_rle_ops_on_largest_canvas(device):
    corner = (1 << 20) - 8
    polygons = Polygons.from_coco([[make_rectangle(corner, corner, corner + 2, corner + 3)]] * 2).to(device)
    expected = [(corner + column << 20) + corner + row for column in (0, 1) for row in (0, 3)] * 2
    assert cpseg_fast.rasterize_rle(polygons, (1 << 20, 1 << 20)).bounds.tolist() == expected
    semantic, labels = torch.ones(1, 4, 4, device=device), torch.zeros(2, dtype=torch.int64, device=device)
    assert (
        cpseg_fast.fuse_masks_rle(polygons, labels, semantic, (1 << 20, 1 << 20)).bounds.tolist() == expected
    )


@pytest.mark.deep
def test_more_than_two_billion_pixels(device):
    polygons = Polygons.from_coco([[make_rectangle(8190, 8189, 8192, 8192)]] * 33).to(device)
    masks = cpseg_fast.rasterize(polygons, (8192, 8192))
    assert masks[:, -3:, -2:].all() and sum(int(mask.count_nonzero()) for mask in masks) == 6 * 33
    corners = masks[::16, -5:, -8:]
    assert_same_rle(cpseg_fast.encode_rle(corners), reference.encode_rle(corners.cpu()))


@pytest.mark.parametrize("mode", ["ray", "sector"])
def test_polar_encode_is_accurate_for_grazing_edges_at_large_coordinates(device, mode):
    """float32 has a resolution of 1/16 here, and one edge crosses the 30-degree ray at 1e-4 radians."""
    origins = torch.tensor([[1e6 + 0.123, 9e5 + 0.456]], dtype=torch.float64)
    angles = torch.tensor([math.pi / 6 - 1e-4, math.pi / 6 + 5e-5, 3.0], dtype=torch.float64)
    vertices = torch.stack([angles.sin(), angles.cos()], 1) * torch.tensor([[100], [200], [7]]) + origins
    arguments = Polygons.from_contours(vertices[None]), origins, torch.zeros(1, dtype=torch.int64)
    expected, _ = reference.polar_encode(*arguments, mode=mode)
    actual, _ = cpseg_fast.polar_encode(*(argument.to(device) for argument in arguments), mode=mode)
    torch.testing.assert_close(actual.cpu(), expected, rtol=2e-7, atol=0)
