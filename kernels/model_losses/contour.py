"""The fused losses of the contour model and PolarMask. A tile holds all rays of a block of rows."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import ceil_div, define_kernel, launch_kernel, select_block_size
from cpseg_fast.kernels.common.primitives import get_block_offsets
from cpseg_fast.kernels.model_losses.terms import (
    MIN_CENTERNESS,
    QUALITY_TERM,
    compute_quality_loss,
    get_row_arguments,
    launch_row_backward,
    load_rows,
    load_sum_gradient,
    reduce_terms,
    store_quality_gradient,
    store_row_sums,
    store_sum_gradients,
)
from cpseg_fast.kernels.polar_iou_loss import compute_distance_gradient, compute_log_ratio, sort_distances
from cpseg_fast.kernels.semantic_loss import (
    compute_semantic_partial_sums,
    crop_targets,
    semantic_loss_backward,
)
from cpseg_fast.structures import model_losses
from cpseg_fast.structures.model_losses import ContourLossInputs, LossState

_DISTANCE_TERM, _OFFSET_TERM = tl.constexpr(2), tl.constexpr(3)
_MAX_MISS_DISTANCE = tl.constexpr(model_losses.MAX_MISS_DISTANCE)
_RADIANS_PER_TURN = tl.constexpr(math.tau)


def compute_losses(inputs: ContourLossInputs, terms: Tensor, state: LossState) -> None:
    """Fill `terms` [T] and `state`."""
    arguments = _get_ray_arguments(inputs)
    row_count = len(inputs.valid)
    program_count = ceil_div(row_count, arguments["BLOCK_ROWS"])
    row_sums = terms.new_empty((2 if inputs.target_offsets is None else 3, 2, program_count))
    # Each row's region of the semantic map.
    boxes = terms.new_empty((row_count, 4))
    labels, image_index = torch.empty_like(inputs.location_index), torch.empty_like(inputs.location_index)
    launch_kernel(
        contour_losses_forward_kernel,
        program_count,
        **get_row_arguments(inputs, state),
        **arguments,
        origins_ptr=inputs.origins,
        location_labels_ptr=inputs.location_labels,
        row_sums_ptr=row_sums,
        boxes_ptr=boxes,
        labels_ptr=labels,
        image_index_ptr=image_index,
        locations_per_image=inputs.location_labels.shape[1],
        semantic_margin=float(inputs.semantic_margin),
        map_stride=float(inputs.map_stride),
        IOU_QUALITY=inputs.iou_quality,
        CROP=inputs.semantic_targets is not None and inputs.semantic_crop,
    )
    semantic_sums = None
    if inputs.semantic_targets is not None:
        cropped = state.shape_targets
        if inputs.semantic_crop:
            crop_targets(inputs.semantic_targets, boxes, labels, image_index, cropped.fill_(-1))
        else:
            cropped.copy_(inputs.semantic_targets)
        semantic_sums = compute_semantic_partial_sums(inputs.semantic_logits, cropped)
    reduce_terms(inputs, row_sums, semantic_sums, terms, state)


def compute_gradients(
    grad_terms: Tensor,
    inputs: ContourLossInputs,
    state: LossState,
    grad_class_logits: Tensor,
    grad_quality_logits: Tensor,
    grad_predictions: Tensor,
    grad_semantic_logits: Tensor,
) -> None:
    """Fill the gradients of the four differentiable inputs."""
    grad_sums = launch_row_backward(
        contour_losses_backward_kernel,
        grad_terms,
        inputs,
        state,
        grad_class_logits,
        grad_quality_logits,
        grad_predictions_ptr=grad_predictions,
        **_get_ray_arguments(inputs),
    )
    if inputs.semantic_targets is not None:
        semantic_loss_backward(
            grad_sums[-1], inputs.semantic_logits, state.shape_targets, grad_semantic_logits
        )


def _get_ray_arguments(inputs: ContourLossInputs) -> dict[str, Any]:
    ray_count = inputs.target_distances.shape[1]
    block_rays = triton.next_power_of_2(ray_count)
    return {
        "predictions_ptr": inputs.predictions,
        "target_distances_ptr": inputs.target_distances,
        "target_offsets_ptr": inputs.target_offsets,
        "prediction_stride": inputs.predictions.shape[1],
        "ray_count": ray_count,
        "offset_weight": float(inputs.offset_weight),
        "BLOCK_ROWS": select_block_size(512, interpreted=1 << 14) // block_rays,
        "BLOCK_RAYS": block_rays,
    }


@triton.jit
def _load_rays(
    values_ptr: tl.tensor, row_stride: tl.tensor, row: tl.tensor, ray: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return tl.load(values_ptr + row[:, None] * row_stride + ray, mask=mask, other=0.0)


@triton.jit
def _compute_sine(turns: tl.tensor) -> tl.tensor:
    """Return sin(2 pi turns) by its Taylor series. `tl.sin` needs an array in local memory."""
    turns -= tl.floor(turns + 0.5)
    turns = tl.where(turns > 0.25, 0.5 - turns, tl.where(turns < -0.25, -0.5 - turns, turns))
    radians = turns * _RADIANS_PER_TURN
    series = tl.full(radians.shape, 1, tl.float32)
    for power in tl.static_range(12, 0, -2):
        series = 1 - radians * radians * (1 / (power * (power + 1))) * series
    return radians * series


@triton.jit
def _store_crop_range(
    box_ptr: tl.tensor,
    coordinates: tl.tensor,
    mask: tl.tensor,
    valid: tl.tensor,
    in_bounds: tl.tensor,
    margin: tl.tensor,
    map_stride: tl.tensor,
) -> None:
    """Store one axis of each contour's expanded bounding box, in cells. A padding row gets an empty box."""
    low = tl.min(tl.where(mask, coordinates, float("inf")), 1)
    high = tl.max(tl.where(mask, coordinates, -float("inf")), 1)
    expansion = (high - low) * margin
    tl.store(box_ptr, tl.where(valid, (low - expansion) / map_stride, 0.0), mask=in_bounds)
    tl.store(box_ptr + 2, tl.where(valid, (high + expansion) / map_stride, 0.0), mask=in_bounds)


@define_kernel()
def contour_losses_forward_kernel(
    quality_logits_ptr: tl.tensor,
    predictions_ptr: tl.tensor,
    location_labels_ptr: tl.tensor,
    valid_ptr: tl.tensor,
    index_ptr: tl.tensor,
    origins_ptr: tl.tensor,
    target_distances_ptr: tl.tensor,
    target_offsets_ptr: tl.tensor,
    row_sums_ptr: tl.tensor,
    centerness_ptr: tl.tensor,
    quality_targets_ptr: tl.tensor,
    boxes_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    image_index_ptr: tl.tensor,
    row_count: tl.int64,
    locations_per_image: tl.int64,
    prediction_stride: tl.int32,
    ray_count: tl.int32,
    offset_weight: tl.float32,
    semantic_margin: tl.float32,
    map_stride: tl.float32,
    IOU_QUALITY: tl.constexpr,
    CROP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_RAYS: tl.constexpr,
) -> None:
    row, ray = get_block_offsets(BLOCK_ROWS), tl.arange(0, BLOCK_RAYS)[None, :]
    valid, index = load_rows(valid_ptr, index_ptr, row, row_count)
    in_bounds, mask = row < row_count, valid[:, None] & (ray < ray_count)
    distance = _load_rays(predictions_ptr, prediction_stride, row, ray, mask)
    target_distance = _load_rays(target_distances_ptr, ray_count, row, ray, mask)

    has_hit = target_distance > _MAX_MISS_DISTANCE
    longest = tl.max(target_distance, 1)
    shortest = tl.min(tl.where(has_hit, target_distance, longest[:, None]), 1)
    centerness = tl.where(valid, tl.maximum(tl.sqrt(shortest / longest), MIN_CENTERNESS), 0.0)
    tl.store(centerness_ptr + row, centerness, mask=in_bounds)

    maximum, minimum = sort_distances(distance, target_distance)
    log_ratio = compute_log_ratio(tl.sum(maximum, 1), tl.sum(minimum, 1))
    store_row_sums(row_sums_ptr, _DISTANCE_TERM, log_ratio, centerness)

    quality_target = tl.exp(-2 * log_ratio) if IOU_QUALITY else centerness
    tl.store(quality_targets_ptr + row, quality_target, mask=in_bounds)
    quality_loss = compute_quality_loss(quality_logits_ptr, index, valid, quality_target)
    store_row_sums(row_sums_ptr, QUALITY_TERM, quality_loss, valid.to(tl.float32))

    turns = ray.to(tl.float32) / ray_count
    if target_offsets_ptr is not None:
        offset = _load_rays(predictions_ptr + ray_count, prediction_stride, row, ray, mask)
        error = tl.abs(offset - _load_rays(target_offsets_ptr, ray_count, row, ray, mask))
        smooth_l1 = tl.where(has_hit, tl.where(error < 1, 0.5 * error * error, error - 0.5), 0.0)
        store_row_sums(
            row_sums_ptr, _OFFSET_TERM, tl.sum(smooth_l1, 1) * offset_weight / ray_count, centerness
        )
        turns += tl.minimum(tl.maximum(offset * ray_count / 360 + 0.5, 0.0), 1.0) / ray_count

    if CROP:
        for axis in tl.static_range(2):
            origin = tl.load(origins_ptr + 2 * row + axis, mask=valid, other=0.0)
            coordinates = origin[:, None] + distance * _compute_sine(turns + 0.25 * axis)
            box_ptr = boxes_ptr + 4 * row + axis
            _store_crop_range(box_ptr, coordinates, mask, valid, in_bounds, semantic_margin, map_stride)
        tl.store(labels_ptr + row, tl.load(location_labels_ptr + index, mask=valid, other=0), mask=in_bounds)
        tl.store(image_index_ptr + row, index // locations_per_image, mask=in_bounds)


@define_kernel()
def contour_losses_backward_kernel(
    quality_logits_ptr: tl.tensor,
    predictions_ptr: tl.tensor,
    location_labels_ptr: tl.tensor,
    valid_ptr: tl.tensor,
    index_ptr: tl.tensor,
    target_distances_ptr: tl.tensor,
    target_offsets_ptr: tl.tensor,
    centerness_ptr: tl.tensor,
    quality_targets_ptr: tl.tensor,
    weight_sums_ptr: tl.tensor,
    grad_terms_ptr: tl.tensor,
    grad_sums_ptr: tl.tensor,
    grad_quality_logits_ptr: tl.tensor,
    grad_predictions_ptr: tl.tensor,
    row_count: tl.int64,
    location_count: tl.int64,
    term_count: tl.int32,
    prediction_stride: tl.int32,
    ray_count: tl.int32,
    offset_weight: tl.float32,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_RAYS: tl.constexpr,
) -> None:
    store_sum_gradients(grad_terms_ptr, weight_sums_ptr, grad_sums_ptr, term_count)
    row, ray = get_block_offsets(BLOCK_ROWS), tl.arange(0, BLOCK_RAYS)[None, :]
    valid, index = load_rows(valid_ptr, index_ptr, row, row_count)
    store_quality_gradient(
        quality_logits_ptr,
        location_labels_ptr,
        grad_quality_logits_ptr,
        location_count,
        index,
        valid,
        tl.load(quality_targets_ptr + row, mask=valid, other=0.0),
        load_sum_gradient(grad_terms_ptr, weight_sums_ptr, QUALITY_TERM),
    )

    mask, in_bounds = valid[:, None] & (ray < ray_count), (row < row_count)[:, None] & (ray < ray_count)
    grad_ray_ptr = grad_predictions_ptr + row[:, None] * prediction_stride + ray
    centerness = tl.load(centerness_ptr + row, mask=valid, other=0.0)
    distance = _load_rays(predictions_ptr, prediction_stride, row, ray, mask)
    target_distance = _load_rays(target_distances_ptr, ray_count, row, ray, mask)
    maximum, minimum = sort_distances(distance, target_distance)
    grad_log_ratio = centerness * load_sum_gradient(grad_terms_ptr, weight_sums_ptr, _DISTANCE_TERM)
    grad_distance = compute_distance_gradient(
        grad_log_ratio, distance, target_distance, tl.sum(maximum, 1), tl.sum(minimum, 1)
    )
    tl.store(grad_ray_ptr, grad_distance, mask=in_bounds)

    if target_offsets_ptr is not None:
        offset = _load_rays(predictions_ptr + ray_count, prediction_stride, row, ray, mask)
        error = offset - _load_rays(target_offsets_ptr, ray_count, row, ray, mask)
        grad_sum = load_sum_gradient(grad_terms_ptr, weight_sums_ptr, _OFFSET_TERM)
        grad_smooth_l1 = (centerness * grad_sum * offset_weight / ray_count)[:, None]
        grad_offset = grad_smooth_l1 * tl.where(error > 1, 1.0, tl.where(error < -1, -1.0, error))
        grad_offset = tl.where(target_distance > _MAX_MISS_DISTANCE, grad_offset, 0.0)
        tl.store(grad_ray_ptr + ray_count, grad_offset, mask=in_bounds)
