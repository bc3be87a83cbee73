"""Small model configurations and batches that the model tests share."""

from dataclasses import replace

import pytest
import torch

from cpseg_fast import Polygons
from cpseg_fast.config import Config
from cpseg_fast.models import Batch, build_model

TINY = Config(
    backbone="small",
    pretrained=False,
    stage_widths=(4, 8, 8),
    strides=(4, 8),
    width=8,
    map_width=8,
    tower_depth=1,
)
EXTREME = {"refiner_size": 18, "refiner_widths": (4, 8), "peak_threshold": 0.0, "center_threshold": 0.0}
VARIANTS = {
    "contour": {},
    "polarmask": {"model": "polarmask", "offsets": False, "semantic": False},
    "rays and semantics": {"offsets": False},
    "offsets alone": {"semantic": False},
    "class-agnostic map": {"class_agnostic_map": True},
    "dice": {"dice_weight": 1.0},
    "offset tower": {"offset_tower": True},
    "concatenated, uncropped": {"map_merge": "concat", "semantic_crop": False},
    "small": {"class_tower": False, "norm": "batch", "quality": "iou", "map_stride": 1, "map_levels": 1},
    "detail map": {"map_detail": True, "map_stride": 1},
    "mask NMS, grown": {"nms": "mask", "fuse_growth": 0.1},
    "condinst": {"model": "condinst"},
    "condinst, cut to boxes": {"model": "condinst", "map_stride": 2, "mask_upsample": 1, "mask_margin": 0.25},
    "extremenet": {"model": "extremenet", **EXTREME},
    "extremenet for crowds": {"model": "extremenet", **EXTREME, "min_radius": 1, "ghosts": "size"}
    | {"group_window": 32, "soft_nms": False, "masks": "octagon", "map_stride": 2, "precision": "bfloat16"},
    "bfloat16": {"precision": "bfloat16"},
    "timm": {"backbone": "resnet10t", "strides": (8, 16, 32, 64, 128)},
}
SQUARE, PIXEL, LINE = (
    [[4, 4, 30, 4, 30, 30, 4, 30]],
    [[40, 9, 41, 9, 41, 10, 40, 10]],
    [[2, 36, 60, 36, 60, 37, 2, 37]],
)

variants = pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)


def make_model(settings, classes=2):
    torch.manual_seed(0)
    return build_model(replace(TINY, **settings), classes)


def make_batch(segmentations, crowd=()):
    """Two images of an odd size; the objects are all in the first."""
    zeros = torch.zeros(len(segmentations), dtype=torch.int64)
    flags = torch.tensor([n in crowd for n in range(len(zeros))], dtype=torch.bool)
    return Batch(torch.randn(2, 3, 45, 67), Polygons.from_coco(segmentations), zeros, zeros, flags)
