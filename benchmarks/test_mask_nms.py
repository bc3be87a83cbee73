import numpy as np
import pytest
import torch

from benchmarks.baselines import make_library_baselines
from benchmarks.workloads import IMAGE_SIZE
from cpseg_fast import mask_nms, rasterize_rle


@pytest.mark.parametrize("count", [10, 100, 1000])
def test_mask_nms(run_benchmark, workloads, device, count):
    contours = workloads.make_contours(count // 5).repeat(5, 1, 1)  # five detections per object
    masks = rasterize_rle(contours + 8 * torch.randn(count, 1, 2, device=device), IMAGE_SIZE)
    scores, dicts = torch.rand(count, device=device), masks.to_coco()

    def run_baseline(library):
        overlaps = np.asarray(library.iou(dicts, dicts, [0] * count)) > 0.5
        suppressed, kept = np.zeros(count, bool), []
        for n in scores.argsort(descending=True, stable=True).tolist():
            if not suppressed[n]:
                kept.append(n)
                suppressed |= overlaps[n]
        return kept

    run_benchmark(
        "mask_nms",
        f"{count:,} masks, five to an object",
        lambda: mask_nms(masks, scores),
        make_library_baselines(run_baseline, "NumPy + "),
        matches=lambda actual, expected: actual.tolist() == expected,
        reference=count <= 10,
    )
