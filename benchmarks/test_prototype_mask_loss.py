from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F

from benchmarks.mask_heads import is_close
from benchmarks.timing import measure_peak_megabytes
from benchmarks.yolo_objects import BATCH_SIZE, INPUT_SIDE, STRIDE, format_coverage, make_objects
from cpseg_fast import prototype_mask_loss
from tests.integrations.yolo import import_ultralytics, make_label_images

POSITIVES_PER_OBJECT = 10  # the `topk` of YOLO's assigner


def make_ultralytics_baseline(prototypes, coefficients, boxes, label_images, object_index):
    """Every anchor is positive, which spares Ultralytics the gradient of the negative ones."""
    criterion = object.__new__(import_ultralytics().utils.loss.v8SegmentationLoss)
    criterion.overlap = True
    object_index, size = object_index.view(BATCH_SIZE, -1), boxes.new_tensor([INPUT_SIDE] * 2)
    assignment = object_index >= 0, label_images.float(), object_index, boxes.view(BATCH_SIZE, -1, 4), None
    return lambda: criterion.calculate_segmentation_loss(
        *assignment, prototypes, coefficients.view(BATCH_SIZE, -1, 32), size
    )


def make_loss_inputs(workloads, object_count):
    """Return the arguments of `prototype_mask_loss`, for `object_count` objects in each image."""
    device = workloads.device
    masks, boxes = make_objects(workloads, BATCH_SIZE * object_count)
    objects = torch.arange(len(boxes), device=device)
    label_images = make_label_images(masks, objects // object_count, BATCH_SIZE)
    objects = objects.repeat_interleave(POSITIVES_PER_OBJECT)
    image_index, labels = objects // object_count, objects % object_count + 1
    prototypes = torch.randn(BATCH_SIZE, 32, *masks.shape[1:], device=device, requires_grad=True)
    coefficients = (torch.randn(len(objects), 32, device=device) / 2).requires_grad_()
    return prototypes, coefficients, boxes[objects] / STRIDE, image_index, label_images, labels


def compute_dense_losses(prototypes, coefficients, cell_boxes, image_index, label_images, labels):
    centers = torch.arange(label_images.shape[1], device=labels.device) + 0.5
    x0, y0, x1, y1 = cell_boxes.T.reshape(4, BATCH_SIZE, -1, 1)
    in_rows, in_columns = (centers >= y0) & (centers < y1), (centers >= x0) & (centers < x1)
    targets = label_images[:, None] == labels.view(BATCH_SIZE, -1, 1, 1)
    logits = coefficients.view(BATCH_SIZE, -1, 32) @ prototypes.flatten(2)
    losses = F.binary_cross_entropy_with_logits(logits.view(targets.shape), targets.float(), reduction="none")
    return (in_rows.float()[:, :, None] @ losses @ in_columns.float()[..., None]).flatten()


@pytest.mark.parametrize(("object_count", "goal"), [(1, None), (12, 20), (100, None)])
def test_prototype_mask_loss(run_benchmark, workloads, device, object_count, goal):
    inputs = make_loss_inputs(workloads, object_count)
    prototypes, coefficients, cell_boxes, _, label_images, labels = inputs
    boxes, areas = cell_boxes * STRIDE, (cell_boxes[:, 2:] - cell_boxes[:, :2]).prod(1)

    def add_backward(compute_loss):
        return lambda: torch.autograd.grad(compute_loss(), (prototypes, coefficients))

    baselines = {"bmm + cross-entropy": add_backward(lambda: (compute_dense_losses(*inputs) / areas).mean())}
    if find_spec("ultralytics"):
        compute_loss = make_ultralytics_baseline(prototypes, coefficients, boxes, label_images, labels - 1)
        baselines["Ultralytics"] = add_backward(compute_loss)

    def make_note(row):
        megabytes = min(measure_peak_megabytes(baseline, device) for baseline in baselines.values())
        return f"{format_coverage(boxes)}; the baselines take at least {megabytes:,.0f} MB"

    run_benchmark(
        "prototype_mask_loss",
        f"{len(boxes):,} positives in {BATCH_SIZE} images, 32x160x160, with backward",
        add_backward(lambda: (prototype_mask_loss(*inputs) / areas).mean()),
        baselines,
        matches=lambda actual, expected: all(map(is_close, actual, expected)),
        goal=goal,
        min_bytes=prototypes.nbytes,  # the gradient
        reference=False,
        make_note=make_note,
    )
