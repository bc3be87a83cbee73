from dataclasses import replace

import torch

import cpseg_fast
from cpseg_fast.models import ResizeInfo, build_model
from tests.gpu.triton_examples.registry import BOOLEANS, DEVICE, RAY_COUNTS, example, make_ones
from tests.models.variants import TINY


@torch.no_grad()
def decode_batch(class_count, **settings):
    model = (
        build_model(replace(TINY, score_threshold=0.0, max_detections=1, **settings), class_count)
        .to(DEVICE)
        .eval()
    )
    model.decode_batch(model.outputs(make_ones(2, 3, 8, 8)), ResizeInfo((8, 8), (8, 8)))


@example(has_labels=BOOLEANS)
def box_nms(has_labels):
    cpseg_fast.box_nms(make_ones(2, 4), make_ones(2), make_ones(2).long() if has_labels else None)


@example(rays=RAY_COUNTS, offsets=BOOLEANS)
def decode_contour_batch(rays, offsets):
    decode_batch(1, rays=rays, offsets=offsets)


@example(mask_channels=(8, 2, 16), mask_margin=(0.25, 0.0))
def decode_condinst_batch(mask_channels, mask_margin):
    decode_batch(2, model="condinst", mask_channels=mask_channels, mask_margin=mask_margin)
