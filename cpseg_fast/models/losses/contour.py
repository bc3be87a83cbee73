"""The losses of the contour model and PolarMask."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from cpseg_fast import (
    PolarTargets,
    contour_dice_loss,
    polar_decode,
    polar_iou_loss,
    rasterize,
    semantic_loss,
    semantic_targets,
)
from cpseg_fast.config import Config
from cpseg_fast.models.batch import Batch
from cpseg_fast.models.dense import DenseOutputs, compute_bounding_boxes, expand_boxes, gather_locations
from cpseg_fast.models.losses.attention import compute_attention_losses
from cpseg_fast.models.losses.dense import (
    apply_fused_output_layers,
    assign_locations,
    compute_fused_terms,
    compute_score_losses,
)
from cpseg_fast.models.losses.foreground import compute_foreground_loss
from cpseg_fast.models.losses.normalizers import compute_normalizer
from cpseg_fast.models.losses.ops import has_fused_contour_losses
from cpseg_fast.structures.model_losses import MAX_MISS_DISTANCE, MIN_CENTERNESS, ContourLossInputs
from cpseg_fast.structures.ragged import get_group_indices

if TYPE_CHECKING:
    from cpseg_fast.models.contour import ContourModel


def compute_contour_losses(model: ContourModel, outputs: DenseOutputs, batch: Batch) -> dict[str, Tensor]:
    """Return the terms class, quality and distance, and those of the enabled parts of the model."""
    config = model.config
    targets = assign_locations(model, batch, config.rays, "sector" if config.offsets else "ray")
    compute_losses = _compute_fused_losses if has_fused_contour_losses(outputs.features) else _compose_losses
    if outputs.map is None or not config.class_agnostic_map:
        losses = compute_losses(model, outputs, batch, targets)
    else:
        losses = compute_losses(model, replace(outputs, map=None), batch, targets)
        losses["semantic"] = compute_foreground_loss(outputs.map, batch, config.map_stride)
    if config.distance_weight != 1:
        losses["distance"] = config.distance_weight * losses["distance"]
    return losses | compute_attention_losses(outputs, batch, targets)


def _compose_losses(
    model: ContourModel, outputs: DenseOutputs, batch: Batch, targets: PolarTargets
) -> dict[str, Tensor]:
    config = model.config
    rows = gather_locations(outputs, targets.index)
    distances, offsets = model.predict_polar_coordinates(rows)

    # Empty sectors are excluded: one of them would zero the centerness of every location of a crescent.
    has_hit, longest = targets.distances > MAX_MISS_DISTANCE, targets.distances.amax(1, keepdim=True)
    centerness = (targets.distances.where(has_hit, longest) / longest).amin(1).sqrt()
    centerness = centerness.clamp(min=MIN_CENTERNESS) * targets.valid
    weight = centerness / compute_normalizer(centerness)

    log_ratio = polar_iou_loss(distances, targets.distances, reduction="none")
    # Polar IoU is a ratio of lengths, so its square approximates the IoU of the areas.
    losses = compute_score_losses(model, outputs, targets, centerness, iou=(-2 * log_ratio).exp())
    losses["distance"] = log_ratio @ weight
    if offsets is not None and targets.offsets is not None:
        errors = F.smooth_l1_loss(offsets, targets.offsets, reduction="none") * has_hit
        losses["offset"] = config.offset_weight * (errors.mean(1) @ weight)
    if outputs.map is not None:
        with torch.no_grad():
            contours = model.compute_contours(rows, distances, offsets)
        losses["semantic"] = compute_semantic_loss(config, outputs.map, batch, targets, contours)
    if config.dice_weight:
        contours = model.compute_contours(rows, distances, offsets)
        losses["dice"] = config.dice_weight * compute_dice_loss(config, contours, batch, targets, weight)
    return losses


def _compute_fused_losses(
    model: ContourModel, outputs: DenseOutputs, batch: Batch, targets: PolarTargets
) -> dict[str, Tensor]:
    config = model.config
    predictions, _ = apply_fused_output_layers(
        model, outputs, targets, model.distance_layer, model.offset_layer
    )
    inputs = ContourLossInputs(
        class_logits=outputs.classes,
        quality_logits=outputs.quality,
        predictions=predictions,
        semantic_logits=predictions.new_empty(0) if outputs.map is None else outputs.map,
        location_labels=targets.labels,
        valid=targets.valid,
        location_index=targets.index,
        origins=targets.origins,
        target_distances=targets.distances,
        target_offsets=targets.offsets,
        semantic_targets=None if outputs.map is None else _rasterize_classes(config, outputs.map, batch),
        iou_quality=config.quality == "iou",
        offset_weight=config.offset_weight,
        semantic_crop=config.semantic_crop,
        semantic_margin=config.semantic_margin,
        map_stride=config.map_stride,
    )
    losses, centerness = compute_fused_terms(inputs)
    if config.dice_weight:
        distances, offsets = predictions, None
        if config.offsets:
            distances, offsets = predictions.chunk(2, 1)
            offsets = offsets.clamp(-180 / config.rays, 180 / config.rays)
        contours = polar_decode(targets.origins, distances, offsets)
        weight = centerness / compute_normalizer(centerness)
        losses["dice"] = config.dice_weight * compute_dice_loss(config, contours, batch, targets, weight)
    return losses


def _rasterize_classes(config: Config, logits: Tensor, batch: Batch) -> Tensor:
    """Return the `semantic_targets` of `batch`, with the shape of `logits`."""
    batch_size, class_count, height, width = logits.shape
    return semantic_targets(
        batch.polygons,
        batch.labels,
        batch.image_index,
        batch_size,
        class_count,
        (height, width),
        stride=config.map_stride,
        crowd=batch.crowd,
    )


def compute_semantic_loss(
    config: Config, logits: Tensor, batch: Batch, targets: PolarTargets, contours: Tensor
) -> Tensor:
    """Return the mean cross-entropy of each class's map around its `contours`, where fusion reads it."""
    boxes = labels = image_index = None
    if config.semantic_crop:
        boxes = (
            expand_boxes(compute_bounding_boxes(contours), config.semantic_margin) * targets.valid[:, None]
        )
        labels, image_index = batch.labels[targets.instance], batch.image_index[targets.instance]
    loss_sum, cell_count = semantic_loss(
        logits,
        _rasterize_classes(config, logits, batch),
        boxes,
        labels,
        image_index,
        stride=config.map_stride,
    )
    return loss_sum / compute_normalizer(cell_count)


def compute_dice_loss(
    config: Config, contours: Tensor, batch: Batch, targets: PolarTargets, weight: Tensor
) -> Tensor:
    """Return the weighted sum of the dice losses of softly rasterized `contours`, as in PolarNeXt.

    An instance's frame encloses its box and all of its predicted contours, so they share one target mask.
    """
    polygons, size = batch.polygons, config.dice_size
    target_boxes = polygons.boxes().float()
    boxes = compute_bounding_boxes(contours.detach()).where(
        targets.valid[:, None], target_boxes[targets.instance]
    )
    instance = targets.instance[:, None].expand(-1, 2)
    low = target_boxes[:, :2].scatter_reduce(0, instance, boxes[:, :2], "amin")
    high = target_boxes[:, 2:].scatter_reduce(0, instance, boxes[:, 2:], "amax")
    frames = expand_boxes(torch.cat([low, high], 1), 2 / size)  # a margin for the soft boundary

    frame_low, frame_high = frames[get_group_indices(polygons.get_point_starts(), polygons.points)].chunk(
        2, 1
    )
    points = (polygons.points - frame_low) * (size / (frame_high - frame_low))
    masks = rasterize(replace(polygons, points=points), (size, size))
    return contour_dice_loss(contours, frames[targets.instance], masks[targets.instance], weight=weight).sum()
