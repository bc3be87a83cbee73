"""Detections of COCO's sizes in a 1080p frame."""

import math

import torch

from cpseg_fast import Polygons

FRAME_SIZE = (1080, 1920)
# A typical COCO image, resized to fit the frame, as (width, height).
IMAGE_EXTENT = (1440, 1080)
# The mean and standard deviation, over 5,120 COCO boxes at that size, of log(sqrt(area)) and of
# log(width / height). Those boxes cover 4.5% of the frame on average.
LOG_SIDE = (math.log(124), 1.03)
LOG_ASPECT_RATIO = (-0.13, 0.77)


def make_boxes(workloads, count):
    """Return float32 boxes [count,4] inside the frame."""
    if workloads.annotations:
        boxes = Polygons.from_coco(workloads.make_segmentations(count, FRAME_SIZE)).boxes().float()
        return boxes.to(workloads.device)
    sides = torch.empty(count, 1).log_normal_(*LOG_SIDE)
    aspect_ratios = torch.empty(count, 1).log_normal_(*LOG_ASPECT_RATIO)
    extents = (sides * aspect_ratios ** torch.tensor([0.5, -0.5])).minimum(torch.tensor(IMAGE_EXTENT))
    corners = torch.rand(count, 2) * (torch.tensor(FRAME_SIZE[::-1]) - extents)
    return torch.cat([corners, corners + extents], 1).to(workloads.device)


def format_coverage(boxes):
    coverage = (boxes[:, 2:] - boxes[:, :2]).prod(1).mean() / math.prod(FRAME_SIZE)
    return f"boxes cover {coverage:.1%}"
