from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F

from benchmarks.baselines import have_similar_masks
from benchmarks.detections import FRAME_SIZE, format_coverage, make_boxes
from cpseg_fast import encode_rle, prototypes_to_rle
from tests.integrations.yolo import import_ultralytics

# YOLO letterboxes the frame to 384x640, with 12 pixels of padding above it. Prototypes are at stride 4.
PROTOTYPE_SHAPE = (32, 96, 160)
SAMPLING = {"scale": (1 / 12, 1 / 12), "offset": (3, 0)}


def encode_local_masks(rois, batches, keep):
    """Convert the result of `process_mask_local` to COCO's RLE."""
    rles = []
    for x0, y0, x1, y1, batch, row in rois.tolist():
        mask = batches[batch][row, None, : y1 - y0, : x1 - x0]
        rles += encode_rle(F.pad(mask, (x0, FRAME_SIZE[1] - x1, y0, FRAME_SIZE[0] - y1))).to_coco()
    return rles


@pytest.mark.parametrize(("count", "goal"), [(1, None), (100, 30), (1000, None)])
def test_prototypes_to_rle(run_benchmark, workloads, device, count, goal):
    prototypes = workloads.make_semantic_logits(PROTOTYPE_SHAPE[0], PROTOTYPE_SHAPE[1:])
    coefficients, boxes = torch.randn(count, len(prototypes), device=device), make_boxes(workloads, count)
    baselines = {}
    if find_spec("ultralytics"):
        import_ultralytics()
        decode_masks = import_module("ultralytics.utils.ops").process_mask_local
        baselines["Ultralytics, without encoding"] = lambda: decode_masks(
            prototypes, coefficients, boxes, FRAME_SIZE
        )

    run_benchmark(
        "prototypes_to_rle",
        f"{count:,} masks of 32 prototypes to 1080x1920",
        lambda: prototypes_to_rle(prototypes, coefficients, boxes, FRAME_SIZE, **SAMPLING).to_coco(),
        baselines,
        matches=lambda actual, expected: have_similar_masks(actual, encode_local_masks(*expected)),
        goal=goal,
        min_bytes=prototypes.nbytes if count > 1 else None,
        reference=count == 1,
        make_note=lambda _: format_coverage(boxes),
    )
