import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.baselines import make_library_baselines
from benchmarks.workloads import IMAGE_SIZE
from cpseg_fast import Polygons, semantic_loss, semantic_targets

STRIDE = 4
MAP_SIZE = (IMAGE_SIZE[0] // STRIDE, IMAGE_SIZE[1] // STRIDE)
parametrize_cases = pytest.mark.parametrize(
    ("batch_size", "classes", "count"), [(1, 1, 1), (4, 80, 30), (4, 80, 300)]
)


def make_scene(workloads, batch_size, classes, count):
    return (
        workloads.make_segmentations(count),
        torch.randint(classes, (count,)),
        torch.randint(batch_size, (count,)),
    )


@parametrize_cases
def test_semantic_targets(run_benchmark, workloads, device, batch_size, classes, count):
    objects, labels, image_index = make_scene(workloads, batch_size, classes, count)
    arguments = [tensor.to(device) for tensor in (Polygons.from_coco(objects), labels, image_index)]
    scaled_objects = [[[v / STRIDE for v in part] for part in parts] for parts in objects]

    def run_baseline(library):
        maps = np.zeros((batch_size, classes, *MAP_SIZE), np.uint8)
        for parts, label, image in zip(scaled_objects, labels.tolist(), image_index.tolist(), strict=True):
            maps[image, label] |= library.decode(library.merge(library.frPyObjects(parts, *MAP_SIZE)))
        return torch.from_numpy(maps).view(torch.int8).to(device)

    run_benchmark(
        "semantic_targets",
        f"{count} on {batch_size} x {classes} x {MAP_SIZE[0]}x{MAP_SIZE[1]}",
        lambda: semantic_targets(*arguments, batch_size, classes, MAP_SIZE, stride=STRIDE),
        make_library_baselines(run_baseline, "NumPy + "),
        matches=torch.equal,
    )


def make_semantic_inputs(workloads, batch_size, classes, count):
    """Return the arguments of `semantic_loss`."""
    objects, labels, image_index = make_scene(workloads, batch_size, classes, count)
    polygons = Polygons.from_coco(objects)
    targets = semantic_targets(polygons, labels, image_index, batch_size, classes, MAP_SIZE)
    logits = torch.randn(targets.shape, device=workloads.device, requires_grad=True)
    boxes = polygons.boxes().float().repeat(9, 1) + 8 * torch.randn(9 * count, 4)  # 9 positives each
    tensors = targets, boxes, labels.repeat(9), image_index.repeat(9)
    return logits, *(tensor.to(workloads.device) for tensor in tensors)


def find_cells(targets, boxes, labels, image_index):
    """Return the flat indices of the cells inside `boxes`."""
    selected = torch.zeros_like(targets, dtype=torch.bool)
    windows = (boxes / STRIDE - 0.5).ceil().clamp(min=0).long().tolist()
    for (x0, y0, x1, y1), label, image in zip(windows, labels.tolist(), image_index.tolist(), strict=True):
        selected[image, label, y0:y1, x0:x1] = True
    return selected.view(-1).nonzero()[:, 0]


def compute_cell_loss(logits, targets, index):
    cells = logits.view(-1).index_select(0, index), targets.view(-1)[index].float()
    return F.binary_cross_entropy_with_logits(*cells, reduction="sum")


@parametrize_cases
def test_semantic_loss(run_benchmark, workloads, device, batch_size, classes, count):
    logits, targets, *box_inputs = make_semantic_inputs(workloads, batch_size, classes, count)

    def run_baseline():
        loss = compute_cell_loss(logits, targets, find_cells(targets, *box_inputs))
        return torch.autograd.grad(loss, logits)[0]

    run_benchmark(
        "semantic_loss",
        f"{9 * count:,} boxes, {batch_size} x {classes} x {MAP_SIZE[0]}x{MAP_SIZE[1]}, with backward",
        lambda: torch.autograd.grad(semantic_loss(logits, targets, *box_inputs, stride=STRIDE)[0], logits)[0],
        {"eager PyTorch": run_baseline},
        matches=lambda actual, expected: torch.allclose(actual, expected, atol=1e-5),
        min_bytes=logits.nbytes,
        reference=count <= 30,
        compile=count == 30,
    )
