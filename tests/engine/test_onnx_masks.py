"""The mask stage of an exported graph on its own, against pycocotools and the ops."""

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask

from cpseg_fast import dynamic_mask_head, fuse_masks, logits_to_rle, rasterize_rle
from cpseg_fast.models.base import ExportedTensors
from cpseg_fast.structures.mask_heads import get_parameter_count

onnxruntime = pytest.importorskip("onnxruntime")
SIZES = [(1, 1), (37, 53), (64, 9)]


def compute_masks(mask_function, per_instance, shared, size, class_count=1):
    """Return [N,H,W] from a graph whose inputs are the decoded tensors, with zeros for removed detections."""
    from onnx import helper

    from cpseg_fast.engine.onnx_graph.mask_loop import INPUT_PREFIX, OPSET_VERSION, append_mask_loop

    count = len(next(iter(per_instance.values())))
    per_instance = {"scores": torch.arange(count), **per_instance}
    shared = {"extent": torch.tensor(size[::-1]), **shared}
    inputs = {INPUT_PREFIX + name: tensor.numpy() for name, tensor in (per_instance | shared).items()}
    values = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim)
        for name, array in inputs.items()
    ]
    opsets = [helper.make_opsetid("", OPSET_VERSION)]
    model = helper.make_model_gen_version(
        helper.make_graph([], "masks", values, values), opset_imports=opsets
    )
    model = append_mask_loop(model, ExportedTensors(mask_function, per_instance, shared), class_count)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    rows, boxes, pixels = session.run(["scores", "boxes", "masks"], inputs)

    masks, start = np.zeros((count, *size), bool), 0
    for row, (x0, y0, x1, y1) in zip(rows, boxes, strict=True):
        crop = pixels[start : (start := start + (y1 - y0) * (x1 - x0))].reshape(y1 - y0, x1 - x0)
        assert all(edge.any() for edge in (crop[0], crop[-1], crop[:, 0], crop[:, -1]))
        masks[row, y0:y1, x0:x1] = crop
    assert start == len(pixels)
    return torch.from_numpy(masks)


def make_points(count, point_count, size):
    """Clusters of points, of any extent, inside and outside the image. Half of them are on a coarse grid."""
    torch.manual_seed(count)
    centers = (torch.rand(count, 1, 2) * 1.6 - 0.3) * torch.tensor(size[::-1])
    points = centers + torch.randn(count, point_count, 2) * torch.rand(count, 1, 1) ** 2 * max(size)
    points[::2] = (2 * points[::2]).round() / 2
    return points


@pytest.mark.parametrize(("count", "size"), [(0, (5, 5)), (256, (1, 1)), (257, (37, 53)), (600, (64, 9))])
def test_contours_match_pycocotools(count, size):
    contours = make_points(count, 7, size)
    masks = compute_masks("rasterize_contour", {"contours": contours}, {}, size)
    for mask, contour in zip(masks, contours, strict=True):
        expected = coco_mask.decode(coco_mask.frPyObjects([contour.flatten().tolist()], *size))[..., 0]
        assert np.array_equal(mask, expected)


@pytest.mark.parametrize(
    ("size", "scale"), list(zip(SIZES, [(1.0, 1.0), (0.31, 0.26), (1.3, 2.5)], strict=True))
)
def test_fusion_matches_op(size, scale):
    contours, labels, semantic = make_points(100, 7, size), torch.arange(100) % 3, torch.randn(3, 13, 11)
    per_instance = {"contours": contours, "labels": labels, "thresholds": torch.full((100,), 0.2)}
    shared = {"semantic": semantic, "map_scale": torch.tensor(scale[::-1])}
    expected = fuse_masks(contours, labels, semantic, size, scale=scale, threshold=0.2)
    assert torch.equal(compute_masks("fuse_contour", per_instance, shared, size), expected)


@pytest.mark.parametrize(("size", "channels", "stride"), list(zip(SIZES, [2, 8, 16], [8, 4, 1], strict=True)))
def test_mask_heads_match_ops(size, channels, stride):
    corners, scale = make_points(100, 2, size), (0.31, 0.26)
    boxes = torch.cat([corners.amin(1), corners.amax(1)], 1)
    features, params = torch.randn(1, channels, 13, 11), torch.randn(100, get_parameter_count(channels))
    points, reaches = corners[:, 0].contiguous(), 8 + 24 * torch.rand(100)
    logits = dynamic_mask_head(features, params, points, reaches, torch.zeros(100).long(), stride=stride)
    expected = logits_to_rle(logits, size, scale=scale, boxes=boxes).decode()
    per_instance = {"params": params, "points": points, "reaches": reaches, "crop_boxes": boxes}
    shared = {"features": features[0], "stride": torch.tensor(stride), "map_scale": torch.tensor(scale[::-1])}
    assert torch.equal(compute_masks("apply_mask_head", per_instance, shared, size), expected)


@pytest.mark.parametrize("count", [0, 80])
def test_object_keeps_only_its_first_label(count):
    size, labels = (37, 53), torch.arange(4 * count) % 3
    contours = make_points(count, 4, size).repeat(4, 1, 1) + 0.4 * torch.randn(4 * count, 4, 2)
    masks = rasterize_rle(contours, size)
    expected, encoded, kept = masks.decode(), masks.to_coco(), []
    for row in range(len(masks)):
        others = [encoded[other] for other in kept if labels[other] != labels[row]]
        if others and coco_mask.iou([encoded[row]], others, [0] * len(others)).max() >= 0.7:
            expected[row] = False
        else:
            kept.append(row)
    assert len(kept) < 3.8 * count or not count
    per_instance = {"contours": contours, "labels": labels}
    assert torch.equal(compute_masks("rasterize_contour", per_instance, {}, size, class_count=3), expected)
