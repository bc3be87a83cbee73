"""Whole passes of other libraries' models, with random weights, with and without their patches."""

import numpy as np
import pytest
import torch

from benchmarks.mask_heads import is_close
from benchmarks.timing import measure_peak_megabytes
from benchmarks.yolo_objects import BATCH_SIZE, INPUT_SIDE, make_objects
from cpseg_fast.integrations import patch_torchvision, patch_ultralytics
from tests.integrations import yolo

FULL_HD = (1080, 1920)


@pytest.fixture
def compare_patch(run_benchmark, device):
    def run(apply_patch, workload, function, *, matches, goal=None):
        def run_patched():
            with apply_patch():
                return function()

        run_benchmark(
            apply_patch.__name__,
            workload,
            run_patched,
            {"unpatched": function},
            matches=matches,
            goal=goal,
            reference=False,
            make_note=lambda _: f"unpatched: {measure_peak_megabytes(function, device):,.0f} MB",
        )

    return run


@pytest.mark.parametrize(("object_count", "goal"), [(12, None), (100, 1.9)])
def test_yolo_training_pass(compare_patch, workloads, device, object_count, goal):
    if device == "cpu" and not goal:
        pytest.skip("a pass takes seconds on a CPU, so only the case with a goal runs there")
    network = yolo.make_network("yolo11n-seg").to(device)
    masks, boxes = make_objects(workloads, BATCH_SIZE * object_count)
    images = torch.rand(BATCH_SIZE, 3, INPUT_SIDE, INPUT_SIDE, device=device)
    batch = yolo.make_batch(images, masks, boxes, torch.arange(len(boxes), device=device) // object_count)

    def matches(actual, expected):
        grads = (torch.cat([grad.flatten() for grad in result[1:]]) for result in (actual, expected))
        return is_close(actual[0], expected[0]) and is_close(*grads)

    compare_patch(
        patch_ultralytics,
        f"YOLO11n-seg, forward and backward, {BATCH_SIZE} images of {object_count} objects at 640x640",
        lambda: yolo.compute_losses_and_grads(network, batch),
        matches=matches,
        goal=goal,
    )


def test_yolo_prediction(compare_patch, workloads, device, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)  # Ultralytics would change the count.
    image = workloads.rng.integers(256, size=(*FULL_HD, 3), dtype=np.uint8)
    model = yolo.make_predictor("yolo11n-seg", torch.rand(2, 3, 384, 640))
    options = {"conf": 1e-5, "max_det": 100, "retina_masks": True, "device": device}
    compare_patch(
        patch_ultralytics,
        "YOLO11n-seg, prediction of 100 masks at 1080p",
        lambda: model.predict(image, **options)[0].masks,
        matches=lambda actual, expected: (actual.data != expected.data).sum() <= 1e-5 * expected.data.sum(),
    )


def test_mask_rcnn_prediction(compare_patch, device):
    detection = pytest.importorskip("torchvision.models.detection")
    if device == "cpu":
        pytest.skip("the network takes seconds on a CPU, where test_mask_rcnn_pasting times the patched part")
    model = detection.maskrcnn_resnet50_fpn(weights_backbone=None, box_score_thresh=0).eval().to(device)
    image = torch.rand(3, *FULL_HD, device=device)
    compare_patch(
        patch_torchvision,
        "Mask R-CNN ResNet-50, prediction of 100 masks at 1080p",
        torch.inference_mode()(lambda: model([image])[0]["masks"]),
        matches=torch.equal,
    )


def test_mask_rcnn_pasting(compare_patch, workloads, device):
    detection = pytest.importorskip("torchvision.models.detection")
    boxes = make_objects(workloads, 100)[1] * torch.tensor(FULL_HD[::-1] * 2, device=device) / INPUT_SIDE
    masks = torch.rand(100, 1, 28, 28, device=device)
    compare_patch(
        patch_torchvision,
        "Mask R-CNN's pasting alone, 100 masks at 1080p",
        lambda: detection.roi_heads.paste_masks_in_image(masks, boxes, FULL_HD),
        matches=torch.equal,
    )
