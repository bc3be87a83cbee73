"""The losses of CondInst."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from cpseg_fast import PolarTargets, dynamic_mask_dice_loss, rasterize
from cpseg_fast.config import Config
from cpseg_fast.models.batch import Batch
from cpseg_fast.models.dense import DenseOutputs, gather_locations
from cpseg_fast.models.losses.attention import compute_attention_losses
from cpseg_fast.models.losses.dense import (
    apply_fused_output_layers,
    assign_locations,
    compute_fused_terms,
    compute_score_losses,
)
from cpseg_fast.models.losses.normalizers import compute_normalizer
from cpseg_fast.models.losses.ops import has_fused_losses
from cpseg_fast.structures.model_losses import GIOU_EPSILON, MIN_CENTERNESS, CondInstLossInputs

if TYPE_CHECKING:
    from cpseg_fast.models.condinst import CondInstModel


def compute_condinst_losses(model: CondInstModel, outputs: DenseOutputs, batch: Batch) -> dict[str, Tensor]:
    """Return the terms class, quality, box and mask, and those of the instance attention."""
    targets = assign_locations(model, batch, rays=4, mode="ray")  # the distances are unused
    compute_losses = _compute_fused_losses if has_fused_losses(outputs.features) else _compose_losses
    losses = compute_losses(model, outputs, batch, targets)
    if model.config.mask_weight != 1:
        losses["mask"] = model.config.mask_weight * losses["mask"]
    return losses | compute_attention_losses(outputs, batch, targets)


def _compose_losses(
    model: CondInstModel, outputs: DenseOutputs, batch: Batch, targets: PolarTargets
) -> dict[str, Tensor]:
    assert outputs.map is not None
    rows = gather_locations(outputs, targets.index)
    boxes = batch.polygons.boxes().float()[targets.instance]

    left_top, right_bottom = rows.points - boxes[:, :2], boxes[:, 2:] - rows.points
    ratios = left_top.minimum(right_bottom) / left_top.maximum(right_bottom).clamp(min=GIOU_EPSILON)
    centerness = ratios.clamp(min=0).prod(1).sqrt().clamp(min=MIN_CENTERNESS) * targets.valid

    dice = _compute_mask_losses(
        model.config, outputs.map.float(), batch, targets, *model.predict_mask_heads(rows)
    )
    # A dice coefficient d, which is 1 - dice, equals an IoU of d / (2 - d).
    losses = compute_score_losses(model, outputs, targets, centerness, iou=(1 - dice) / (1 + dice))
    losses["box"] = giou_loss(model.predict_boxes(rows), boxes) @ centerness / compute_normalizer(centerness)
    losses["mask"] = dice.sum() / compute_normalizer(targets.valid)
    return losses


def _compute_fused_losses(
    model: CondInstModel, outputs: DenseOutputs, batch: Batch, targets: PolarTargets
) -> dict[str, Tensor]:
    assert outputs.map is not None
    config, polygons = model.config, batch.polygons
    predictions, row_strides = apply_fused_output_layers(
        model, outputs, targets, model.box_layer, model.controller
    )
    box_distances, params = predictions.split([4, model.controller.out_features], 1)
    # Each op would otherwise copy its slice twice, in the forward and in the backward pass.
    box_distances, params = box_distances.contiguous(), params.contiguous()
    dice_losses = _compute_mask_losses(
        config,
        outputs.map,
        batch,
        targets,
        params=params,
        locations=targets.origins,
        scales=config.reach * row_strides,
        image_index=targets.index // targets.labels.shape[1],
    )
    inputs = CondInstLossInputs(
        class_logits=outputs.classes,
        quality_logits=outputs.quality,
        box_distances=box_distances,
        dice_losses=dice_losses,
        location_labels=targets.labels,
        valid=targets.valid,
        location_index=targets.index,
        origins=targets.origins,
        instance=targets.instance,
        points=polygons.points,
        part_starts=polygons.part_starts,
        instance_starts=polygons.instance_starts,
        holes=polygons.holes,
        iou_quality=config.quality == "iou",
    )
    losses, _ = compute_fused_terms(inputs)
    return losses


def _compute_mask_losses(
    config: Config,
    mask_features: Tensor,
    batch: Batch,
    targets: PolarTargets,
    params: Tensor,
    locations: Tensor,
    scales: Tensor,
    image_index: Tensor,
) -> Tensor:
    """Return the dice loss [M] of each row's mask head, which is 0 in padding rows."""
    height, width = (config.mask_upsample * extent for extent in mask_features.shape[2:])
    points = batch.polygons.points / (config.map_stride / config.mask_upsample)
    masks = rasterize(replace(batch.polygons, points=points), (height, width))
    return dynamic_mask_dice_loss(
        mask_features,
        params,
        locations,
        scales,
        image_index,
        masks,
        targets.instance,
        weight=targets.valid.float(),
        stride=config.map_stride,
        upsample=config.mask_upsample,
    )


def giou_loss(boxes: Tensor, target_boxes: Tensor) -> Tensor:
    """Return the generalized IoU loss [M] of paired boxes [M,4].

    torchvision's implementation indexes with a boolean mask, which synchronizes the host with the GPU.
    """
    low, high, target_low, target_high = boxes[:, :2], boxes[:, 2:], target_boxes[:, :2], target_boxes[:, 2:]
    overlap_size = (high.minimum(target_high) - low.maximum(target_low)).clamp(min=0)
    enclosing_size = high.maximum(target_high) - low.minimum(target_low)
    sizes = torch.stack([high - low, target_high - target_low, overlap_size, enclosing_size])
    area, target_area, intersection, enclosing_area = sizes[..., 0] * sizes[..., 1]
    union = area + target_area - intersection
    return 2 - intersection / union.clamp(min=GIOU_EPSILON) - union / enclosing_area.clamp(min=GIOU_EPSILON)
