import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import RLE, Polygons, mask_nms, reference, use_backend
from tests.generators import make_rectangle, make_stars, make_strided


def make_rectangle_masks(boxes, size):
    return reference.rasterize_rle(Polygons.from_coco([[make_rectangle(*box)] for box in boxes]), size)


@pytest.mark.parametrize("backend_name", ["reference", "cpu"])
def test_matches_torchvision_on_rectangles(two_threads, backend_name):
    corners = torch.randint(0, 30, (300, 2))
    boxes = torch.cat([corners, corners + torch.randint(5, 20, (300, 2))], 1)
    scores, labels = torch.rand(300), torch.randint(0, 3, (300,))
    expected = pytest.importorskip("torchvision.ops").batched_nms(
        boxes.double(), scores.double(), labels, 0.37
    )
    with use_backend(backend_name):
        assert torch.equal(
            mask_nms(make_rectangle_masks(boxes.tolist(), (50, 50)), scores, labels, iou_threshold=0.37),
            expected,
        )


@given(st.sampled_from([0, 0.1, 0.5, 1]), st.booleans(), st.integers(0, 99))
@settings(max_examples=8)
def test_matches_reference(backend, device, threshold, has_labels, seed):
    masks = reference.rasterize_rle(make_stars(12, (30, 30), seed=seed), (30, 30))
    scores, labels = torch.randint(0, 5, (12,)).float(), torch.randint(0, 2, (12,)) if has_labels else None
    device_labels = None if labels is None else make_strided(labels.to(device))
    kept = mask_nms(masks.to(device), make_strided(scores.to(device)), device_labels, iou_threshold=threshold)
    assert kept.device.type == device.type
    assert torch.equal(kept.cpu(), reference.mask_nms(masks, scores, labels, iou_threshold=threshold))


def test_suppression_is_not_transitive_and_ties_use_index(backend, device):
    chain = make_rectangle_masks([(0, 0, 10, 1), (2, 0, 12, 1), (4, 0, 14, 1)], (1, 14)).to(device)
    assert mask_nms(chain, torch.ones(3, device=device)).tolist() == [0, 2]


def test_iou_at_threshold_and_empty_masks_are_kept(backend, device):
    masks = make_rectangle_masks([(0, 0, 4, 1), (0, 0, 2, 1), (0, 0, 0, 0), (0, 0, 0, 0)], (1, 4)).to(device)
    assert mask_nms(masks, torch.arange(4.0, device=device)).tolist() == [3, 2, 1, 0]


def test_no_masks(backend, device):
    kept = mask_nms(RLE.from_coco([]).to(device), torch.zeros(0, device=device))
    assert kept.shape == (0,) and kept.dtype == torch.int64


@pytest.mark.parametrize(
    ("overrides", "error_type"),
    [
        ({"masks": torch.zeros(1, 4, 4, dtype=torch.bool)}, TypeError),
        ({"scores": torch.zeros(2)}, ValueError),
        ({"scores": torch.tensor([math.nan])}, ValueError),
        ({"labels": torch.zeros(1)}, TypeError),
        ({"iou_threshold": 50}, ValueError),
    ],
)
def test_invalid_arguments_raise(overrides, error_type):
    with pytest.raises(error_type, match=next(iter(overrides))):
        mask_nms(
            **{"masks": make_rectangle_masks([(0, 0, 2, 2)], (4, 4)), "scores": torch.ones(1)} | overrides
        )
