import pytest
import torch

from benchmarks.baselines import (
    have_similar_masks,
    make_library_baselines,
    upsample_and_encode,
    upsample_and_threshold,
)
from benchmarks.nonzero_encoder import make_nonzero_baselines
from benchmarks.workloads import IMAGE_SIZE
from cpseg_fast import logits_to_rle

MAP_SIZE = (192, 320)


def make_ragged_logits(workloads, count):
    """Disks of 400 to 720 pixels in diameter, with holes and islands in a band around the outline."""
    height, width = MAP_SIZE
    x, y, radius = torch.rand(3, count, 1, 1, device=workloads.device)
    columns, rows = (torch.arange(side, device=workloads.device) for side in (width, height))
    distance = torch.hypot(columns - (0.25 + 0.5 * x) * width, rows[:, None] - (0.25 + 0.5 * y) * height)
    return 4 - 4 * distance / (50 + 40 * radius) + workloads.make_semantic_logits(count, MAP_SIZE, 6)


LOGIT_GENERATORS = {
    "maps": lambda workloads, count: workloads.make_instance_logits(count, MAP_SIZE),
    "large ragged masks": make_ragged_logits,
    "half-set maps": lambda workloads, count: workloads.make_semantic_logits(count, MAP_SIZE, 16),
}


@pytest.mark.parametrize(
    ("count", "kind", "goal"),
    [
        (1, "maps", None),
        (100, "maps", 50),
        (100, "large ragged masks", 60),
        (100, "half-set maps", 25),
        (1000, "maps", None),
    ],
)
def test_logits_to_rle(run_benchmark, workloads, device, count, kind, goal):
    logits = LOGIT_GENERATORS[kind](workloads, count)

    run_benchmark(
        "logits_to_rle",
        f"{count:,} {kind} at stride 4 to 768x1280",
        lambda: logits_to_rle(logits, IMAGE_SIZE).to_coco(),
        make_library_baselines(lambda library: upsample_and_encode(library, logits, IMAGE_SIZE), "PyTorch + ")
        | make_nonzero_baselines(lambda: upsample_and_threshold(logits, IMAGE_SIZE), device),
        matches=have_similar_masks,
        goal=goal,
        min_bytes=logits.nbytes,
        reference=count <= 100 and kind == "maps",
    )
