"""The detail map that inference computes only around contours, against the dense map."""

from unittest import mock

import numpy as np
import pytest
import torch

from cpseg_fast import _native
from cpseg_fast.config import Config
from cpseg_fast.models import ResizeInfo, build_model

pytestmark = pytest.mark.skipif(_native.INSTRUCTION_SET == "portable", reason="no native convolutions")
SETTINGS = {
    "backbone": "small",
    "pretrained": False,
    "strides": (4,),
    "width": 16,
    "tower_depth": 1,
    "norm": "batch",
    "map_detail": True,
    "map_stride": 1,
    "score_threshold": 0.0,
}


def fill_new_tensors_with_nan():
    """Makes a read of an uninitialized pixel change the result."""
    return mock.patch.object(torch, "empty_like", lambda like: torch.full_like(like, torch.nan))


@torch.no_grad()
@pytest.mark.parametrize("seed", range(12))
def test_regions_equal_dense_map(seed):
    rng = np.random.default_rng(seed)
    config = Config(**SETTINGS, stage_widths=(int(rng.choice([4, 16, 24])), 16))
    model, (height, width) = build_model(config, 1 + seed % 3).eval(), rng.integers(40, 130, 2).tolist()
    images = torch.randn(3, 3, height, width)
    corners = rng.integers(-10, [width + 10, height + 10], (seed, 2))
    regions = np.column_stack(
        [rng.integers(3, size=seed), corners, corners + rng.integers(30, size=(seed, 2))]
    )
    expected = model.outputs(images).map
    with fill_new_tensors_with_nan():
        actual = model.map_branch.compute_regions(model.compute_inference_outputs(images).map_inputs, regions)
    assert actual.shape == expected.shape and actual.isfinite().all()
    assert (actual != 0).float().mean() < 0.5
    for image, x0, y0, x1, y1 in regions.clip(min=0):
        torch.testing.assert_close(actual[image, :, y0:y1, x0:x1], expected[image, :, y0:y1, x0:x1])


@torch.no_grad()
@pytest.mark.parametrize("original_size", [(40, 50), (90, 121), (400, 333)])
@pytest.mark.parametrize(("class_count", "fuse_growth"), [(1, 0.0), (3, 0.3)])
def test_deferred_map_gives_the_same_masks(original_size, class_count, fuse_growth):
    # With a negative threshold, a cell that was not computed would be foreground.
    settings = {"max_detections": 6, "fuse_growth": fuse_growth, "fuse_threshold": -0.05}
    model = build_model(Config(**SETTINGS, **settings, stage_widths=(16, 16)), class_count).eval()
    images, resize_info = 10 * torch.randn(2, 3, 90, 121), ResizeInfo(original_size, (90, 121))
    model.distance_layer.weight.normal_(std=0.1)
    model.map_branch.output.bias -= model.outputs(images).map.mean() + 0.05
    expected = model.decode_batch(model.outputs(images), resize_info)
    outputs = model.compute_inference_outputs(images)
    assert outputs.map is None
    with fill_new_tensors_with_nan():
        actual = model.decode_batch(outputs, resize_info)
    assert sum(len(detections.masks) for detections in expected) > 0
    assert [entry.masks.to_coco() for entry in actual] == [entry.masks.to_coco() for entry in expected]
