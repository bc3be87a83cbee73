"""Examples of the label, overlap, mask head, extreme point and soft outline ops."""

import torch

import cpseg_fast
from cpseg_fast import reference
from cpseg_fast.structures.mask_heads import get_parameter_count
from tests.generators import make_blobs, make_stars
from tests.gpu.triton_examples.registry import (
    BOOLEANS,
    DEVICE,
    FLOAT_DTYPES,
    RAY_COUNTS,
    example,
    make_ones,
    make_squares,
)


@example(rays=RAY_COUNTS, mode=("sector", "ray"))
def polar_encode(rays, mode):
    cpseg_fast.polar_encode(make_squares(), make_ones(1, 2), make_ones(1).long() - 1, rays=rays, mode=mode)


@example(rays=RAY_COUNTS, mode=("sector", "ray"), crowd=BOOLEANS, level_count=(5, 1, 8))
def polar_targets(rays, mode, crowd, level_count):
    zeros, strides = make_ones(1).long() - 1, [8 << level for level in range(level_count)]
    options = {
        "strides": strides,
        "size_bounds": [8 * stride for stride in strides[:-1]],
        "rays": rays,
        "mode": mode,
    }
    crowd_flags = zeros if crowd else None
    cpseg_fast.polar_targets(
        make_squares(), zeros, zeros, 1, (8, 8), crowd=crowd_flags, ensure_positive=True, **options
    )


@example(crowd=BOOLEANS)
def mask_iou(crowd):
    masks = reference.encode_rle(make_blobs(2, (9, 9))).to(DEVICE)
    cpseg_fast.mask_iou(masks, masks, make_ones(2).bool() if crowd else None)


@example(has_labels=BOOLEANS)
def mask_nms(has_labels):
    masks = reference.rasterize_rle(make_stars(2, (9, 9)), (9, 9)).to(DEVICE)
    cpseg_fast.mask_nms(masks, make_ones(2), make_ones(2).long() if has_labels else None)


def make_mask_heads(channels, dtype):
    features, params = (
        make_ones(1, channels, 2, 2, dtype=dtype),
        make_ones(1, get_parameter_count(channels), dtype=dtype),
    )
    return features.requires_grad_(), params, make_ones(1, 2), make_ones(1), make_ones(1).long() - 1


@example(channels=(8, 2, 16), dtype=FLOAT_DTYPES)
def dynamic_mask_head(channels, dtype):
    cpseg_fast.dynamic_mask_head(*make_mask_heads(channels, dtype)).sum().backward()


@example(channels=(8, 2, 16), dtype=FLOAT_DTYPES[::2], upsample=(2, 1, 4), has_weight=BOOLEANS)
def dynamic_mask_dice_loss(channels, dtype, upsample, has_weight):
    targets = make_ones(1, 2 * upsample, 2 * upsample).bool(), make_ones(1).long() - 1
    options = {"weight": make_ones(1) if has_weight else None, "upsample": upsample}
    cpseg_fast.dynamic_mask_dice_loss(*make_mask_heads(channels, dtype), *targets, **options).sum().backward()


@example(dtype=FLOAT_DTYPES, has_offsets=BOOLEANS)
def extreme_decode(dtype, has_offsets):
    offsets = make_ones(1, 4, 2, 2, 2, dtype=dtype) if has_offsets else None
    cpseg_fast.extreme_decode(make_ones(1, 5, 1, 2, 2, dtype=dtype), offsets, k=2, max_detections=8)


@example(crowd=BOOLEANS)
def extreme_targets(crowd):
    ones = make_ones(1).long()
    cpseg_fast.extreme_targets(
        cpseg_fast.extreme_points(make_squares()), ones, ones, 2, 2, (4, 4), crowd=ones if crowd else None
    )


@example()
def soft_rasterize():
    cpseg_fast.soft_rasterize(make_ones(1, 3, 2).requires_grad_(), make_ones(1, 4), (2, 2)).sum().backward()


@example(dtype=(torch.bool, *FLOAT_DTYPES), has_weight=BOOLEANS)
def contour_dice_loss(dtype, has_weight):
    arguments = make_ones(1, 3, 2).requires_grad_(), make_ones(1, 4), make_ones(1, 2, 2, dtype=dtype)
    cpseg_fast.contour_dice_loss(*arguments, weight=make_ones(1) if has_weight else None).sum().backward()


@example(dtype=(torch.int64, torch.int32, torch.int16, torch.uint8), rays=(32, 3))
def star_dist(dtype, rays):
    cpseg_fast.star_dist(make_ones(1, 2, 2, dtype=dtype), rays)
