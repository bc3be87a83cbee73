from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cpseg_fast import Polygons, locations, rasterize
from cpseg_fast.models import Batch, ResizeInfo, build_model
from cpseg_fast.models.dense import DenseOutputs
from cpseg_fast.models.losses.dense import assign_locations
from tests.models.variants import TINY, VARIANTS, make_model, variants


@variants
@pytest.mark.parametrize(("threshold", "has_detections"), [(0.0, True), (0.9, False)])
@torch.no_grad()
def test_decode_returns_masks_of_original_size(settings, threshold, has_detections):
    model = make_model(settings | {"score_threshold": threshold}).eval()
    masks, scores, labels, _ = model.decode(
        model.outputs(torch.randn(1, 3, 45, 67)), ResizeInfo((90, 130), (45, 67))
    )
    assert masks.decode().shape == (len(scores), 90, 130)
    assert (len(labels) > 0) == has_detections
    assert torch.equal(scores, scores.sort(descending=True).values)


def decode_ideal_outputs(config, polygons, resize_info):
    """Return the masks of objects of distinct classes, decoded from outputs equal to their targets."""
    model, count = build_model(config, len(polygons)), len(polygons)
    resized = replace(
        polygons, points=polygons.points / resize_info.to_original_pixels(torch.ones(2, dtype=torch.float64))
    )
    labels, zeros = torch.arange(count), torch.zeros(count, dtype=torch.int64)
    batch = Batch(torch.zeros(1, 3, *resize_info.input_size), resized, labels, zeros, zeros.bool())
    targets = assign_locations(model, batch, config.rays, "sector" if config.offsets else "ray")
    points, index = locations(resize_info.input_size, config.strides), targets.index[targets.valid]

    # The features hold the targets, and the layers that read them are bypassed.
    features, quality = torch.zeros(1, len(points), 2, config.rays), torch.zeros(1, len(points))
    features[0, index, 0] = targets.distances[targets.valid]
    features[0, index, 1] = targets.offsets[targets.valid] if config.offsets else 0
    quality[0, index] = targets.centerness[targets.valid]
    model.predict_polar_coordinates = lambda sampled: (
        sampled.features[:, 0],
        sampled.features[:, 1] if config.offsets else None,
    )
    classes = torch.where(targets.labels[..., None] == labels, 20.0, -20.0)
    semantic = F.avg_pool2d(
        rasterize(resized, resize_info.input_size)[None].float() - 0.5, config.map_stride, ceil_mode=True
    )
    levels = torch.zeros(len(points), dtype=torch.int64)
    outputs = DenseOutputs(classes, quality, features, semantic if config.semantic else None, points, levels)
    masks, _, decoded_labels, _ = model.decode(outputs, resize_info)
    return masks.decode()[[decoded_labels.tolist().index(label) for label in range(count)]]


@pytest.mark.parametrize("input_size", [(240, 330), (167, 230), (413, 567)])
@pytest.mark.parametrize(
    ("settings", "min_iou"),
    [(VARIANTS["polarmask"], 0.96), ({"semantic": False}, 0.96), ({"map_stride": 2}, 0.96)],
)
def test_ideal_outputs_decode_to_ground_truth(input_size, settings, min_iou):
    # A shift of half a pixel each way would lower the IoU of these ellipses by 3% to 4%.
    angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
    ellipses = [(40.3, 50.6, 26, 21), (290.8, 200.1, 20, 30), (170, 120, 60, 45)]
    outlines = [np.stack([x + a * np.cos(angles), y + b * np.sin(angles)], 1) for x, y, a, b in ellipses]
    polygons = Polygons.from_coco([[outline.ravel().tolist()] for outline in outlines])
    masks = decode_ideal_outputs(replace(TINY, **settings), polygons, ResizeInfo((240, 330), input_size))
    expected = rasterize(polygons, (240, 330))
    assert ((masks & expected).sum((1, 2)) / (masks | expected).sum((1, 2))).min() > min_iou
