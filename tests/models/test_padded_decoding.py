"""Batched decoding on the GPU backends, compared with the CPU backend on the same network outputs."""

from dataclasses import replace

import pytest
import torch

from cpseg_fast import use_backend
from cpseg_fast.models import ResizeInfo, padded_decoding
from cpseg_fast.models.padded_decoding import Capacities
from tests.gpu.launch_counter import count_launches
from tests.models.variants import VARIANTS, make_model

RESIZE_INFO = ResizeInfo(original_size=(41, 75), input_size=(32, 64))
CASES = {
    "contour": {"fuse_growth": 0.08, "fuse_min_cells": 3.0, "max_candidates": 0},
    "polarmask": VARIANTS["polarmask"],
    "condinst": VARIANTS["condinst, cut to boxes"] | {"max_detections": 4},
}
FURTHER_CASES = {
    "limits": {"offset_tower": True, "max_candidates": 5, "max_detections": 3, "rays": 7},
    "mask NMS": {"nms": "mask", "max_candidates": 4},
    "condinst without margin": {"model": "condinst", "max_detections": 2},
}

pytestmark = pytest.mark.parametrize("backend", ["triton", "cuda"], indirect=True)


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


@use_backend("cpu")
def make_case(settings, device, class_count=2):
    """Return a model and outputs on `device`, and the CPU's detections. The second of 3 images has none."""
    model = make_model(settings | {"score_threshold": 0.3, "nms_threshold": 0.05}, class_count).eval()
    for layer in model.children():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.normal_(std=2.0 if layer is getattr(model, "offset_layer", None) else 0.12)
    model.level_scales.copy_(torch.tensor([0.9, 1.2]))
    outputs = model.outputs(torch.zeros(3, 3, *RESIZE_INFO.input_size))
    # Few distinct logits, so that many scores tie exactly and none are within rounding error of each other.
    # The interpreter runs one program for each mask, so it gets few candidates.
    lowest_logit = -14 if device.type == "cuda" else -30 * class_count
    classes = torch.randint(lowest_logit, 3, outputs.classes.shape).float()
    classes[1] = -9
    outputs = replace(
        outputs,
        classes=classes,
        quality=torch.randint(2, outputs.quality.shape) * 1.3,
        features=torch.randn_like(outputs.features),
        map=None if outputs.map is None else 3 * torch.randn_like(outputs.map),
    )
    with use_backend("cpu"):
        expected = model.decode_batch(outputs, RESIZE_INFO)
    assert [len(detections.scores) > 0 for detections in expected] == [True, False, True]
    model.capacities = model.capacities._replace(detections=max(len(result.scores) for result in expected))
    tensors = {name: tensor.to(device) for name, tensor in vars(outputs).items() if tensor is not None}
    return model.to(device), replace(outputs, **tensors), expected


def assert_same_detections(actual, expected):
    for (masks, scores, labels, exceeded_limits), reference in zip(actual, expected, strict=True):
        assert exceeded_limits == reference.exceeded_limits
        assert masks.device.type == "cpu"
        assert masks.to_coco() == reference.masks.to_coco()
        torch.testing.assert_close(scores, reference.scores, atol=1e-6, rtol=0)
        torch.testing.assert_close(labels, reference.labels)


@pytest.mark.parametrize("settings", CASES.values(), ids=CASES)
def test_capacity_overflow_is_retried_and_next_batch_meets_launch_budget(backend, device, settings):
    model, outputs, expected = make_case(settings, device)
    model.capacities = Capacities(candidates=1, detections=1, window_rows=1, window_width=1)
    assert_same_detections(model.decode_batch(outputs, RESIZE_INFO), expected)

    with count_launches() as counts:
        detections = model.decode_batch(outputs, RESIZE_INFO)
        strings = [image_detections.masks.to_coco() for image_detections in detections]
    assert strings == [image_detections.masks.to_coco() for image_detections in expected]
    counts.assert_within(launches=25, syncs=1)


@pytest.mark.parametrize("settings", FURTHER_CASES.values(), ids=FURTHER_CASES)
@pytest.mark.quick_interpreted_cases(1)
def test_further_settings_match_cpu(backend, device, settings):
    model, outputs, expected = make_case(settings, device, class_count=1)
    assert_same_detections(model.decode_batch(outputs, RESIZE_INFO), expected)


def test_nonfinite_features_give_no_detections(backend, device):
    model, outputs, expected = make_case(CASES["polarmask"] | {"max_detections": 2}, device)
    outputs.features[0] = float("nan")
    detections = model.decode_batch(outputs, RESIZE_INFO)
    assert len(detections[0].scores) == 0
    assert_same_detections(detections[1:], expected[1:])


def test_oversized_window_buffer_falls_back_to_chunks(backend, device, monkeypatch):
    model, outputs, expected = make_case(CASES["condinst"] | {"max_detections": 2}, device)
    model.capacities = Capacities(detections=2, window_rows=1, window_width=1)
    monkeypatch.setattr(padded_decoding, "MAX_WINDOW_CELLS", 10)
    assert_same_detections(model.decode_batch(outputs, RESIZE_INFO), expected)
    assert model.capacities == type(model).capacities
