import numpy as np
import pytest

from benchmarks.baselines import make_library_baselines
from benchmarks.workloads import IMAGE_SIZE
from cpseg_fast import RLE, mask_iou, rasterize_rle


@pytest.mark.parametrize(("count", "goal"), [(5, None), (100, 3), (1000, None)])
def test_mask_iou(run_benchmark, workloads, device, count, goal):
    a, b = (rasterize_rle(workloads.make_contours(count), IMAGE_SIZE).to_coco() for _ in range(2))
    run_benchmark(
        "mask_iou",
        f"{count:,} x {count:,}, with from_coco",
        lambda: mask_iou(RLE.from_coco(a).to(device), RLE.from_coco(b).to(device)),
        make_library_baselines(lambda library: library.iou(a, b, [0] * count)),
        matches=lambda actual, expected: np.array_equal(actual.cpu().numpy(), expected),
        goal=goal,
        reference=count <= 5,
    )
