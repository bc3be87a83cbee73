import numpy as np
import pytest
import torch

from cpseg_fast import Polygons, extreme_points, extreme_targets


def render_with_numpy(points, labels, image_index, batch_size, classes, size):
    """Render one Gaussian window at a time on the host, as the data loaders of detectors do."""
    heatmaps = np.zeros((batch_size, 5, classes, *size), np.float32)
    points = (points.cpu().numpy().astype(np.float32) / 4).clip(0, size[::-1])
    cells = np.minimum(points.astype(int), np.array(size[::-1]) - 1)
    centers = np.stack([cells[:, 1, 0] + cells[:, 3, 0], cells[:, 0, 1] + cells[:, 2, 1]], 1) // 2
    w, h = np.ceil(points[:, 3, 0] - points[:, 1, 0]), np.ceil(points[:, 2, 1] - points[:, 0, 1])
    radii = np.where(w * h > 0, (w + h - np.sqrt((w - h) ** 2 + 2.8 * w * h)) // 4, -1).astype(int)
    keypoints = np.concatenate([cells, centers[:, None]], 1)
    for instance_keypoints, r, label, image in zip(
        *(array.tolist() for array in (keypoints, radii, labels, image_index)), strict=True
    ):
        profile = np.exp(np.arange(-r, r + 1) ** 2 / (-2 * ((2 * r + 1) / 6) ** 2)).astype(np.float32)
        gaussian = np.outer(profile, profile)
        for kind, (x, y) in enumerate(instance_keypoints if r >= 0 else ()):
            window = heatmaps[image, kind, label, max(y - r, 0) : y + r + 1, max(x - r, 0) : x + r + 1]
            np.maximum(
                window,
                gaussian[max(r - y, 0) :, max(r - x, 0) :][: window.shape[0], : window.shape[1]],
                out=window,
            )
    return torch.from_numpy(heatmaps).to(labels.device)


@pytest.mark.parametrize(("batch_size", "classes", "count"), [(1, 1, 8), (4, 80, 30), (4, 1, 1200)])
def test_extreme_targets(run_benchmark, workloads, device, batch_size, classes, count):
    points = extreme_points(Polygons.from_coco(workloads.make_segmentations(count, (512, 512)))).to(device)
    indices = (torch.randint(limit, (count,), device=device) for limit in (classes, batch_size))
    arguments = points, *indices, batch_size, classes, (128, 128)
    run_benchmark(
        "extreme_targets",
        f"{count:,} objects, {batch_size} x {classes} x 128x128",
        lambda: extreme_targets(*arguments).heatmaps,
        {"NumPy": lambda: render_with_numpy(*arguments)},
        matches=lambda actual, expected: torch.allclose(actual, expected, atol=1e-6),
        reference=count < 100,
    )
