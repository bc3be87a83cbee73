"""Compares `logits_to_masks` with other libraries' post-processing, on smooth logits of known masks.

Run `python -m benchmarks.agreement [--annotations FILE]`. It prints the table of docs/examples.md.
"""

import argparse
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.workloads import Workloads
from cpseg_fast import Polygons, logits_to_masks, rasterize
from tests.integrations.huggingface import import_transformers
from tests.integrations.yolo import import_ultralytics

IMAGE_SIZE = HEIGHT, WIDTH = 720, 1160
STRIDE = 4


def make_logits(polygons: Polygons, input_side: int, content_size: tuple[int, int], top: int = 0) -> Tensor:
    """Return stride-4 logits in [-8, 8] for a square input that holds the image below `top` padding rows."""
    matrix = torch.tensor([[content_size[1] / WIDTH, 0, 0], [0, content_size[0] / HEIGHT, top]])
    masks = rasterize(polygons.transform(matrix), (input_side, input_side)).float()
    return 16 * F.avg_pool2d(masks, 2 * STRIDE, STRIDE, STRIDE // 2, count_include_pad=False) - 8


def decode_letterboxed(logits: Tensor, content_size: tuple[int, int], top: int = 0) -> Tensor:
    scale = content_size[0] / HEIGHT / STRIDE, content_size[1] / WIDTH / STRIDE
    return logits_to_masks(logits, IMAGE_SIZE, scale=scale, offset=(top / STRIDE, 0))


def decode_ultralytics(polygons: Polygons) -> tuple[Tensor, Tensor]:
    ops = import_ultralytics().utils.ops
    top, _, *content_size = ops.letterbox_span((640, 640), IMAGE_SIZE)  # 121 rows of padding
    logits = make_logits(polygons, 640, content_size, top)
    boxes = torch.tensor([0, 0, WIDTH, HEIGHT]).expand(len(logits), 4)
    library_masks = ops.process_mask_native(logits, torch.eye(len(logits)), boxes, IMAGE_SIZE)
    return decode_letterboxed(logits, content_size, top), library_masks.bool()


def decode_mask2former(polygons: Polygons) -> tuple[Tensor, Tensor]:
    logits = make_logits(polygons, 1024, (1024, 1024))
    processor = import_transformers().Mask2FormerImageProcessor()
    library_masks = []
    for query_logits in logits:  # The processor reorders the queries of one call.
        outputs = SimpleNamespace(
            class_queries_logits=torch.zeros(1, 1, 2), masks_queries_logits=query_logits[None, None]
        )
        (result,) = processor.post_process_instance_segmentation(
            outputs, threshold=0, target_sizes=[IMAGE_SIZE]
        )
        library_masks.append(result["segmentation"] == 0)
    return logits_to_masks(logits, IMAGE_SIZE), torch.stack(library_masks)


def decode_sam(polygons: Polygons) -> tuple[Tensor, Tensor]:
    content_size = round(1024 * HEIGHT / WIDTH), 1024
    logits = make_logits(polygons, 1024, content_size)
    processor = import_transformers().SamImageProcessor()
    (library_masks,) = processor.post_process_masks([logits[None]], [IMAGE_SIZE], [content_size])
    return decode_letterboxed(logits, content_size), library_masks[0]


def format_mean_iou(a: Tensor, b: Tensor) -> str:
    """Average over the pairs of masks, except those in which both are empty."""
    ious = torch.stack([(x & y).count_nonzero() / (x | y).count_nonzero() for x, y in zip(a, b, strict=True)])
    return f"{ious.nanmean():.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--annotations", type=Path, help="a COCO file whose polygons replace generated ones")
    workloads = Workloads(0, parser.parse_args().annotations, "cpu")
    polygons = Polygons.from_coco(workloads.make_segmentations(100, IMAGE_SIZE))
    ground_truth = rasterize(polygons, IMAGE_SIZE)
    print(
        "| library | cpseg-fast with the library | cpseg-fast with the truth | the library with the truth |"
    )
    print("| --- | --- | --- | --- |")
    for name, decode in {
        "Ultralytics": decode_ultralytics,
        "Mask2Former": decode_mask2former,
        "SAM": decode_sam,
    }.items():
        masks, library_masks = decode(polygons)
        pairs = (masks, library_masks), (masks, ground_truth), (library_masks, ground_truth)
        print(f"| {name} | {' | '.join(format_mean_iou(*pair) for pair in pairs)} |")


if __name__ == "__main__":
    main()
