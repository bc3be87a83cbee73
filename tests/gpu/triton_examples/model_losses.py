import torch

from cpseg_fast.models.losses import ops
from cpseg_fast.structures.model_losses import CondInstLossInputs, ContourLossInputs, OutputLayerInputs
from tests.gpu.triton_examples.registry import (
    BOOLEANS,
    FLOAT_DTYPES,
    RAY_COUNTS,
    example,
    make_ones,
    make_squares,
)

# Layer width, feature count, length outputs, linear outputs and pyramid levels.
LAYER_SHAPES = ((128, 128, 36, 36, 3), (256, 256, 4, 169, 5), (48, 48, 36, 0, 1), (7, 14, 360, 360, 8))


def make_assignment():
    """Return the assignment of an image whose only location is a positive."""
    return {"valid": make_ones(1).bool(), "location_index": make_ones(1).long() - 1}


def make_score_inputs(dtype, iou_quality):
    return make_assignment() | {
        "location_labels": make_ones(1, 1).long() - 1,
        "class_logits": make_ones(1, 1, 16, dtype=dtype).requires_grad_(),
        "quality_logits": make_ones(1, 1, dtype=dtype),
        "origins": make_ones(1, 2),
        "iou_quality": iou_quality,
    }


@example(shape=LAYER_SHAPES, dtype=(torch.bfloat16, torch.float32))
def output_layers(shape, dtype):
    width, feature_count, length_count, linear_count, level_count = shape
    inputs = OutputLayerInputs(
        features=make_ones(1, 1, feature_count, dtype=dtype).requires_grad_(),
        length_weight=make_ones(length_count, width),
        length_bias=make_ones(length_count),
        linear_weight=make_ones(linear_count, width),
        linear_bias=make_ones(linear_count),
        level_scales=make_ones(level_count),
        level_strides=make_ones(level_count),
        location_levels=make_ones(1).long() - 1,
        **make_assignment(),
    )
    ops.output_layers(*inputs)[0].sum().backward()


@example(rays=RAY_COUNTS, polarmask=(False, True))
def contour_losses(rays, polarmask):
    semantic_logits = make_ones(1, 16, 1, 1, dtype=torch.bfloat16)
    inputs = ContourLossInputs(
        predictions=make_ones(1, rays if polarmask else 2 * rays),
        semantic_logits=make_ones(0) if polarmask else semantic_logits,
        target_distances=make_ones(1, rays),
        target_offsets=None if polarmask else make_ones(1, rays),
        semantic_targets=None if polarmask else semantic_logits.to(torch.int8),
        offset_weight=0.2,
        semantic_crop=True,
        semantic_margin=0.1,
        map_stride=4,
        **make_score_inputs(torch.float32 if polarmask else torch.bfloat16, iou_quality=not polarmask),
    )
    ops.contour_losses(*inputs)[0].sum().backward()


@example(dtype=FLOAT_DTYPES, iou_quality=BOOLEANS)
def condinst_losses(dtype, iou_quality):
    inputs = CondInstLossInputs(
        box_distances=make_ones(1, 4),
        dice_losses=make_ones(1),
        instance=make_ones(1).long() - 1,
        **vars(make_squares()),
        **make_score_inputs(dtype, iou_quality),
    )
    ops.condinst_losses(*inputs)[0].sum().backward()
