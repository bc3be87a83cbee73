"""Objects of COCO's sizes on YOLO's 640x640 input."""

import torch

from cpseg_fast import Polygons, rasterize

INPUT_SIDE = 640
STRIDE = 4
BATCH_SIZE = 4
# Shrinks the generated outlines to COCO's boxes, which cover 4.7% of the input on average.
GENERATED_SCALE = 0.62


def make_objects(workloads, count):
    """Return bool masks [count,160,160], and boxes [count,4] in input pixels."""
    segmentations = workloads.make_segmentations(count, (INPUT_SIDE, INPUT_SIDE))
    polygons = Polygons.from_coco(segmentations)
    matrices = torch.eye(2, 3).repeat(count, 1, 1)
    if not workloads.annotations:
        matrices *= GENERATED_SCALE
        matrices[:, :, 2] = (1 - GENERATED_SCALE) * polygons.centroids()
    boxes = polygons.transform(matrices).boxes().float().clamp(0, INPUT_SIDE)
    masks = rasterize(polygons.transform(matrices / STRIDE), (INPUT_SIDE // STRIDE,) * 2)
    return masks.to(workloads.device), boxes.to(workloads.device)


def format_coverage(boxes):
    coverage = (boxes[:, 2:] - boxes[:, :2]).prod(1).mean() / INPUT_SIDE**2
    return f"boxes cover {coverage:.1%}"
