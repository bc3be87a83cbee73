import numpy as np
import pytest
import torch

from benchmarks.baselines import have_equal_strings, make_library_baselines
from benchmarks.nonzero_encoder import make_nonzero_baselines
from benchmarks.workloads import IMAGE_SIZE
from cpseg_fast import rasterize, rasterize_rle


@pytest.mark.parametrize(("count", "goal"), [(1, None), (100, 5), (1000, None)])
def test_rasterize_rle(run_benchmark, workloads, device, count, goal):
    contours = workloads.make_contours(count)
    coordinate_lists = contours.flatten(1).tolist()  # the baselines' input format; not timed
    baselines = make_library_baselines(lambda library: library.frPyObjects(coordinate_lists, *IMAGE_SIZE))
    baselines |= make_nonzero_baselines(lambda: rasterize(contours, IMAGE_SIZE), device, "rasterize + ")

    def run_candidate():
        return rasterize_rle(contours, IMAGE_SIZE).to_coco()

    run_benchmark(
        "rasterize_rle",
        f"{count:,} contours, 768x1280",
        run_candidate,
        baselines,
        matches=have_equal_strings,
        goal=goal,
    )


@pytest.mark.parametrize(("count", "goal"), [(1, None), (100, 1), (1000, None)])
def test_rasterize(run_benchmark, workloads, device, count, goal):
    """Zeroed pages are committed lazily, so on a CPU both implementations read their result once."""
    cv2 = pytest.importorskip("cv2")
    contours = workloads.make_contours(count)
    vertices = (contours - 0.5).round().int().cpu().numpy()

    def run_candidate():
        masks = rasterize(contours, IMAGE_SIZE)
        return np.count_nonzero(masks.numpy()) if device == "cpu" else masks

    def rasterize_with_opencv():
        masks = np.zeros((count, *IMAGE_SIZE), np.uint8)
        for mask, polygon in zip(masks, vertices, strict=True):
            cv2.fillPoly(mask, [polygon], 1)
        return np.count_nonzero(masks.view(bool))

    def have_similar_areas(actual, expected):  # OpenCV also fills the boundary pixels
        return 1 <= expected / int(torch.as_tensor(actual).sum()) < 1.1

    workload, baselines = f"{count:,} contours, 768x1280, and one read", {"OpenCV": rasterize_with_opencv}
    run_benchmark(
        "rasterize",
        workload,
        run_candidate,
        baselines,
        matches=have_similar_areas,
        goal=goal,
        min_bytes=count * 768 * 1280,
        reference=count <= 100,
    )
