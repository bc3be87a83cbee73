import math

import pytest
import torch
from torchvision.models.detection.roi_heads import paste_masks_in_image

from benchmarks.baselines import have_similar_masks, make_library_baselines, to_column_major
from benchmarks.detections import FRAME_SIZE, format_coverage, make_boxes
from benchmarks.nonzero_encoder import make_nonzero_baselines
from cpseg_fast import encode_rle, paste_masks, paste_masks_rle

MASK_SIDE = 28


def make_inputs(workloads, count):
    """Return probabilities [count,28,28] of ragged disks that fill their boxes, and the boxes."""
    offsets = torch.linspace(-1, 1, MASK_SIDE, device=workloads.device)
    noise = workloads.make_semantic_logits(count, (MASK_SIDE, MASK_SIDE), region_size=4)
    logits = 8 * (0.9 - torch.hypot(offsets, offsets[:, None])) + 2 * noise
    return logits.sigmoid(), make_boxes(workloads, count)


def paste_with_torchvision(masks, boxes):
    return paste_masks_in_image(masks[:, None], boxes, FRAME_SIZE)[:, 0] > 0.5


def paste_and_encode(library, masks, boxes):
    """One mask at a time stays in the cache, and transposed inputs produce column-major masks."""
    rles = []
    for mask, box in zip(masks.mT.split(1), boxes[:, [1, 0, 3, 2]].split(1), strict=True):
        transposed = paste_masks_in_image(mask[None], box, FRAME_SIZE[::-1])[0] > 0.5
        rles += library.encode(to_column_major(transposed.mT))
    return rles


@pytest.mark.parametrize(("count", "goal"), [(1, None), (100, 100), (1000, None)])
def test_paste_masks_rle(run_benchmark, workloads, device, count, goal):
    masks, boxes = make_inputs(workloads, count)
    baselines = make_library_baselines(
        lambda library: paste_and_encode(library, masks, boxes), "torchvision + "
    )
    baselines |= make_nonzero_baselines(
        lambda: paste_with_torchvision(masks, boxes), device, "torchvision + "
    )

    run_benchmark(
        "paste_masks_rle",
        f"{count:,} masks of 28x28 to 1080x1920",
        lambda: paste_masks_rle(masks, boxes, FRAME_SIZE, convention="torchvision").to_coco(),
        baselines,
        matches=have_similar_masks,
        goal=goal,
        reference=count == 1,
        make_note=lambda _: format_coverage(boxes),
    )


@pytest.mark.parametrize(("count", "goal"), [(1, None), (100, 10)])
def test_paste_masks(run_benchmark, workloads, count, goal):
    masks, boxes = make_inputs(workloads, count)

    run_benchmark(
        "paste_masks",
        f"{count:,} masks of 28x28 to 1080x1920",
        lambda: paste_masks(masks, boxes, FRAME_SIZE, convention="torchvision"),
        {"torchvision": lambda: paste_with_torchvision(masks, boxes)},
        matches=lambda *results: have_similar_masks(*(encode_rle(result).to_coco() for result in results)),
        goal=goal,
        min_bytes=count * math.prod(FRAME_SIZE),
        reference=count == 1,
        make_note=lambda _: format_coverage(boxes),
    )
