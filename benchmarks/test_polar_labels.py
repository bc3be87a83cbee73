import numpy as np
import pytest
import torch

from benchmarks.workloads import IMAGE_SIZE
from cpseg_fast import Polygons, polar_encode, polar_targets
from cpseg_fast.structures.pyramid import SIZE_BOUNDS, STRIDES, make_levels

LEVELS = make_levels(IMAGE_SIZE, STRIDES, SIZE_BOUNDS)
ANGLES = np.arange(36) * (np.pi / 18)
RAYS = np.stack([np.sin(ANGLES), np.cos(ANGLES)]).round(15)


def encode_sectors_with_numpy(a, b, origins):
    """Return distances and offsets [M,36] from `origins` [M,2] to the edges from `a` to `b`, both [E,2]."""
    a, b = a - origins[:, None], b - origins[:, None]
    normals = np.stack([RAYS[1], -RAYS[0]])
    side_a, side_b = a @ normals, b @ normals  # [M,E,36]
    row, edge, ray = np.nonzero((side_a * side_b <= 0) & (side_a != side_b))
    cross = a[..., 1] * b[..., 0] - a[..., 0] * b[..., 1]
    ray_distances = np.zeros((len(origins), 36))
    np.maximum.at(
        ray_distances, (row, ray), cross[row, edge] / (side_b[row, edge, ray] - side_a[row, edge, ray])
    )
    next_distances = np.roll(ray_distances, -1, 1)
    distances, offsets = (
        np.maximum(ray_distances, next_distances),
        np.where(ray_distances >= next_distances, -5.0, 5.0),
    )

    radius, angle = np.hypot(a[..., 0], a[..., 1]), np.degrees(np.arctan2(a[..., 0], a[..., 1])) % 360
    cell = (np.arange(len(origins))[:, None] * 36 + (angle // 10).astype(int) % 36).ravel()
    np.maximum.at(distances.ravel(), cell, radius.ravel())
    farthest = radius.ravel() == distances.ravel()[cell]
    offsets.ravel()[cell[farthest]] = angle.ravel()[farthest] % 10 - 5
    return np.maximum(distances, 1e-6), offsets


def compute_targets_with_numpy(objects, labels, image_index, batch_size):
    """Test only the 3x3 cells around each object's centroid on each level."""
    strides, rows, columns, lower, upper = (np.array(values)[:, None] for values in zip(*LEVELS, strict=True))
    starts = np.cumsum(rows * columns)[:, None] - rows * columns
    dy, dx = np.mgrid[-1:2, -1:2].reshape(2, 9)
    assignments = np.full((batch_size, int((rows * columns).sum())), -1)
    boxes = [(*np.concatenate(parts).min(0), *np.concatenate(parts).max(0)) for parts in objects]
    candidates = {}
    for n in np.argsort([(x1 - x0) * (y1 - y0) for x0, y0, x1, y1 in boxes], kind="stable")[::-1]:
        a, b = np.concatenate(objects[n]), np.concatenate([np.roll(part, -1, 0) for part in objects[n]])
        cross = np.split(
            a[:, 0] * b[:, 1] - a[:, 1] * b[:, 0],
            np.cumsum([len(part) for part in objects[n][:-1]], dtype=int),
        )
        cross = np.concatenate([part * np.sign(part.sum()) for part in cross])
        cx, cy = np.rint(cross @ (a + b) * (2**20 / 3 / cross.sum())) / 2**20  # rounded as in the op
        x0, y0, x1, y1 = boxes[n]
        i, j = (cy // strides).astype(int) + dy, (cx // strides).astype(int) + dx
        x, y = j * strides + strides // 2, i * strides + strides // 2
        sides = np.stack([x - x0, y - y0, x1 - x, y1 - y])
        max_side = sides.max(0)
        keep = (
            (sides.min(0) > 0)
            & (lower <= max_side)
            & (max_side <= upper)
            & (np.maximum(abs(x - cx), abs(y - cy)) < 1.5 * strides)
        )
        keep &= (i >= 0) & (i < rows) & (j >= 0) & (j < columns)
        index = image_index[n] * assignments.shape[1] + (starts + i * columns + j)[keep]
        assignments.ravel()[index] = n
        candidates[n] = (a, b, index, np.stack([x[keep], y[keep]], 1))

    encoded = []
    for n, (a, b, index, origins) in candidates.items():
        is_assigned = assignments.ravel()[index] == n
        encoded.append((index[is_assigned], *encode_sectors_with_numpy(a, b, origins[is_assigned])))
    index, distances, offsets = map(np.concatenate, zip(*encoded, strict=True))
    assignments.ravel()[index] = labels[assignments.ravel()[index]]
    return assignments, index, distances, offsets, np.sqrt(distances.min(1) / distances.max(1))


def have_same_targets(actual, expected):
    labels, index, distances, *_ = expected
    actual_distances = actual.distances[actual.valid].cpu().numpy()
    return (actual.labels.cpu().numpy() == labels).all() and np.allclose(
        actual_distances, distances[index.argsort()], atol=1e-3
    )


@pytest.mark.parametrize(("batch_size", "count", "goal"), [(1, 7, None), (16, 120, 40), (16, 1200, None)])
def test_polar_targets(run_benchmark, workloads, device, batch_size, count, goal):
    objects = workloads.make_segmentations(count)
    labels, image_index = torch.randint(80, (count,)), torch.arange(count) * batch_size // count
    arrays = [[np.reshape(part, (-1, 2)) for part in parts] for parts in objects]
    arguments = (
        Polygons.from_coco(objects).to(device),
        labels.to(device),
        image_index.to(device),
        batch_size,
        IMAGE_SIZE,
    )
    run_benchmark(
        "polar_targets",
        f"{batch_size} images of 768x1280, {count:,} objects",
        lambda: polar_targets(*arguments),
        {
            "NumPy": lambda: compute_targets_with_numpy(
                arrays, labels.numpy(), image_index.numpy(), batch_size
            )
        },
        matches=have_same_targets,
        goal=goal,
        min_bytes=sum(tensor.nbytes for tensor in vars(polar_targets(*arguments)).values()),
    )


@pytest.mark.parametrize(("count", "rays"), [(1, 36), (1000, 36), (1000, 360)])
def test_polar_encode(run_benchmark, workloads, device, count, rays):
    polygons = Polygons.from_coco(workloads.make_segmentations(count)).to(device)
    arguments = polygons, polygons.centroids(), torch.arange(count, device=device)
    workload = f"{count:,} objects, {rays} rays"
    run_benchmark("polar_encode", workload, lambda: polar_encode(*arguments, rays=rays), {}, matches=None)
