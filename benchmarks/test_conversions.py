import math

import numpy as np
import pytest
import torch

from cpseg_fast import RLE, Polygons

# A goal of 0.5 is twice the time of the copy.
LABEL_IMAGE_CASES = [(256, 20, None), (4096, 5000, 0.5), (12288, 45_000, None)]


def make_label_image(rng, side, count):
    """Return int32 [side,side] with `count` disks of radius 12 to 28 in random order, some touching."""
    labels, cells_per_side = np.zeros((side, side), np.int32), math.isqrt(count - 1) + 1
    cell_size = side // cells_per_side
    offsets = np.arange(cell_size) + 0.5 - cell_size / 2
    distances = np.hypot(offsets[:, None], offsets)
    for label, cell in enumerate(rng.permutation(cells_per_side**2)[:count], 1):
        top, left = (cell_size * index for index in divmod(cell, cells_per_side))
        labels[top : top + cell_size, left : left + cell_size][distances < rng.uniform(12, 28)] = label
    return labels


@pytest.mark.parametrize(("side", "count", "goal"), LABEL_IMAGE_CASES)
@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_from_label_image(run_benchmark, workloads, device, dtype, side, count, goal):
    labels = make_label_image(workloads.rng, side, count).astype(dtype)
    label_image = torch.from_numpy(labels).to(device)
    run_benchmark(
        "RLE.from_label_image",
        f"{count:,} objects, {side}x{side} {dtype}",
        lambda: RLE.from_label_image(label_image),
        {"one NumPy copy": labels.copy},
        matches=lambda actual, expected: np.array_equal(actual[0].to_label_image().cpu(), expected),
        goal=goal,
        min_bytes=labels.nbytes,
        reference=False,
    )


@pytest.mark.parametrize(("side", "count", "goal"), LABEL_IMAGE_CASES)
def test_to_label_image(run_benchmark, workloads, device, side, count, goal):
    labels = make_label_image(workloads.rng, side, count)
    masks, _ = RLE.from_label_image(torch.from_numpy(labels).to(device))
    run_benchmark(
        "RLE.to_label_image",
        f"{count:,} objects, {side}x{side}",
        masks.to_label_image,
        {"one NumPy copy": labels.copy},
        matches=lambda actual, expected: np.array_equal(actual.cpu(), expected),
        goal=goal,
        min_bytes=labels.nbytes,
        reference=False,
    )


def test_to_polygons(run_benchmark, workloads, device):
    cv2 = pytest.importorskip("cv2")
    labels = make_label_image(workloads.rng, 4096, 5000)
    masks, _ = RLE.from_label_image(torch.from_numpy(labels).to(device))
    boxes = masks.boxes().long().tolist()
    crops = [np.uint8(labels[y0:y1, x0:x1] == n) for n, (x0, y0, x1, y1) in enumerate(boxes, 1)]

    def find_contours():
        return [
            cv2.findContours(crop, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE, offset=box[:2])[0][0]
            for crop, box in zip(crops, boxes, strict=True)
        ]

    def have_equal_boxes(actual, expected):
        """OpenCV's vertices are the indices of boundary pixels."""
        corners = [[*contour.min((0, 1)), *contour.max((0, 1)) + 1] for contour in expected]
        return actual.boxes().tolist() == corners

    run_benchmark(
        "RLE.to_polygons",
        "5,000 objects, 4096x4096",
        masks.to_polygons,
        {"OpenCV on cropped masks": find_contours},
        matches=have_equal_boxes,
        reference=False,
    )


@pytest.mark.parametrize("count", [100, 10_000])
def test_transform(run_benchmark, workloads, device, count):
    host = Polygons.from_coco(workloads.make_segmentations(count))
    polygons, matrices = host.to(device), workloads.rng.normal(size=(count, 2, 3))

    def transform_with_numpy():
        repeated = np.repeat(matrices, host.get_point_starts().diff().numpy(), axis=0)
        x, y = host.points.numpy().T[..., None]
        return repeated[..., 0] * x + repeated[..., 1] * y + repeated[..., 2]

    run_benchmark(
        "Polygons.transform",
        f"{count:,} instances, one matrix each",
        lambda: polygons.transform(matrices),
        {"NumPy": transform_with_numpy},
        matches=lambda actual, expected: np.allclose(actual.points.cpu(), expected),
        reference=False,
    )
