"""The fused losses of CondInst. Boxes are tiles of shape [rows,2], with x and y along the last axis."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import ceil_div, define_kernel, launch_kernel, select_block_size
from cpseg_fast.kernels.common.primitives import get_block_offsets
from cpseg_fast.kernels.geometry.polygons import compute_bounding_box, load_part_range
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
from cpseg_fast.structures import model_losses
from cpseg_fast.structures.model_losses import CondInstLossInputs, LossState

_BOX_TERM, _MASK_TERM = tl.constexpr(2), tl.constexpr(3)
_EPSILON = tl.constexpr(model_losses.GIOU_EPSILON)
_BLOCK_POINTS = tl.constexpr(64)


def compute_losses(inputs: CondInstLossInputs, terms: Tensor, state: LossState) -> None:
    """Fill `terms` [T] and `state`."""
    block_rows = select_block_size(8, interpreted=256)
    program_count = ceil_div(len(inputs.valid), block_rows)
    row_sums = terms.new_empty((3, 2, program_count))
    launch_kernel(
        condinst_losses_forward_kernel,
        program_count,
        **get_row_arguments(inputs, state),
        **_get_box_arguments(inputs, state),
        dice_losses_ptr=inputs.dice_losses,
        instance_ptr=inputs.instance,
        polygons=(inputs.points, inputs.part_starts, inputs.instance_starts, inputs.holes),
        row_sums_ptr=row_sums,
        IOU_QUALITY=inputs.iou_quality,
        BLOCK_ROWS=block_rows,
    )
    reduce_terms(inputs, row_sums, None, terms, state)


def compute_gradients(
    grad_terms: Tensor,
    inputs: CondInstLossInputs,
    state: LossState,
    grad_class_logits: Tensor,
    grad_quality_logits: Tensor,
    grad_box_distances: Tensor,
    grad_dice_losses: Tensor,
) -> None:
    """Fill the gradients of the four differentiable inputs."""
    launch_row_backward(
        condinst_losses_backward_kernel,
        grad_terms,
        inputs,
        state,
        grad_class_logits,
        grad_quality_logits,
        **_get_box_arguments(inputs, state),
        grad_box_distances_ptr=grad_box_distances,
        grad_dice_losses_ptr=grad_dice_losses,
        BLOCK_ROWS=select_block_size(128, interpreted=256),
    )


def _get_box_arguments(inputs: CondInstLossInputs, state: LossState) -> dict[str, Any]:
    return {
        "box_distances_ptr": inputs.box_distances,
        "origins_ptr": inputs.origins,
        "target_boxes_ptr": state.shape_targets,
    }


@triton.jit
def _get_corner_offsets(row: tl.tensor) -> tl.tensor:
    """Return the [rows,2] offsets of (x0, y0) in an [M,4] tensor. Those of (x1, y1) are greater by 2."""
    return 4 * row[:, None] + tl.arange(0, 2)[None, :]


@triton.jit
def _load_predicted_boxes(
    box_distances_ptr: tl.tensor, origins_ptr: tl.tensor, row: tl.tensor, valid: tl.tensor
) -> tl.tuple:
    """Return each row's origin, and the low and the high corner of its box."""
    mask = valid[:, None]
    origin = tl.load(origins_ptr + 2 * row[:, None] + tl.arange(0, 2)[None, :], mask=mask, other=0.0)
    distance_ptr = box_distances_ptr + _get_corner_offsets(row)
    low = origin - tl.load(distance_ptr, mask=mask, other=0.0)
    high = origin + tl.load(distance_ptr + 2, mask=mask, other=0.0)
    return origin, low, high


@triton.jit
def _multiply_axes(values: tl.tensor) -> tl.tensor:
    x, y = tl.split(values)
    return x * y


@triton.jit
def _swap_axes(values: tl.tensor) -> tl.tensor:
    x, y = tl.split(values)
    return tl.join(y, x)


@triton.jit
def _compare_boxes(
    low: tl.tensor, high: tl.tensor, target_low: tl.tensor, target_high: tl.tensor
) -> tl.tuple:
    """Return the signed size of the intersection and the size of the enclosing box, then three areas."""
    overlap_size = tl.minimum(high, target_high) - tl.maximum(low, target_low)
    enclosing_size = tl.maximum(high, target_high) - tl.minimum(low, target_low)
    intersection = _multiply_axes(tl.maximum(overlap_size, 0.0))
    union = _multiply_axes(high - low) + _multiply_axes(target_high - target_low) - intersection
    return overlap_size, enclosing_size, intersection, union, _multiply_axes(enclosing_size)


@triton.jit
def _select_side_gradient(excess: tl.tensor, grad_inside: tl.tensor, grad_outside: tl.tensor) -> tl.tensor:
    """Select by how far a side lies outside the target's. A tie gives the mean, as in `torch.minimum`."""
    grad_tie = 0.5 * (grad_inside + grad_outside)
    return tl.where(excess < 0, grad_inside, tl.where(excess > 0, grad_outside, grad_tie))


@define_kernel()
def condinst_losses_forward_kernel(
    quality_logits_ptr: tl.tensor,
    box_distances_ptr: tl.tensor,
    dice_losses_ptr: tl.tensor,
    valid_ptr: tl.tensor,
    index_ptr: tl.tensor,
    origins_ptr: tl.tensor,
    instance_ptr: tl.tensor,
    polygons: tl.tuple,
    row_sums_ptr: tl.tensor,
    centerness_ptr: tl.tensor,
    quality_targets_ptr: tl.tensor,
    target_boxes_ptr: tl.tensor,
    row_count: tl.int64,
    IOU_QUALITY: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    row = get_block_offsets(BLOCK_ROWS)
    valid, index = load_rows(valid_ptr, index_ptr, row, row_count)
    in_bounds = row < row_count
    first_part, end_part = load_part_range(polygons, tl.load(instance_ptr + row, mask=valid, other=0), valid)
    x0, y0, x1, y1, _ = compute_bounding_box(polygons, first_part, end_part, _BLOCK_POINTS)
    target_low = tl.join(x0.to(tl.float32), y0.to(tl.float32))
    target_high = tl.join(x1.to(tl.float32), y1.to(tl.float32))
    tl.store(target_boxes_ptr + _get_corner_offsets(row), target_low, mask=in_bounds[:, None])
    tl.store(target_boxes_ptr + _get_corner_offsets(row) + 2, target_high, mask=in_bounds[:, None])

    origin, low, high = _load_predicted_boxes(box_distances_ptr, origins_ptr, row, valid)
    nearer = tl.minimum(origin - target_low, target_high - origin)
    farther = tl.maximum(origin - target_low, target_high - origin)
    centerness = tl.sqrt(_multiply_axes(tl.maximum(nearer / tl.maximum(farther, _EPSILON), 0.0)))
    centerness = tl.where(valid, tl.maximum(centerness, MIN_CENTERNESS), 0.0)
    tl.store(centerness_ptr + row, centerness, mask=in_bounds)

    _overlap_size, _size, intersection, union, enclosing = _compare_boxes(low, high, target_low, target_high)
    giou_loss = 2 - intersection / tl.maximum(union, _EPSILON) - union / tl.maximum(enclosing, _EPSILON)
    store_row_sums(row_sums_ptr, _BOX_TERM, giou_loss, centerness)

    dice_loss = tl.load(dice_losses_ptr + row, mask=valid, other=0.0)
    store_row_sums(row_sums_ptr, _MASK_TERM, dice_loss, valid.to(tl.float32))

    quality_target = (1 - dice_loss) / (1 + dice_loss) if IOU_QUALITY else centerness
    tl.store(quality_targets_ptr + row, quality_target, mask=in_bounds)
    quality_loss = compute_quality_loss(quality_logits_ptr, index, valid, quality_target)
    store_row_sums(row_sums_ptr, QUALITY_TERM, quality_loss, valid.to(tl.float32))


@define_kernel()
def condinst_losses_backward_kernel(
    quality_logits_ptr: tl.tensor,
    box_distances_ptr: tl.tensor,
    location_labels_ptr: tl.tensor,
    valid_ptr: tl.tensor,
    index_ptr: tl.tensor,
    origins_ptr: tl.tensor,
    centerness_ptr: tl.tensor,
    quality_targets_ptr: tl.tensor,
    target_boxes_ptr: tl.tensor,
    weight_sums_ptr: tl.tensor,
    grad_terms_ptr: tl.tensor,
    grad_sums_ptr: tl.tensor,
    grad_quality_logits_ptr: tl.tensor,
    grad_box_distances_ptr: tl.tensor,
    grad_dice_losses_ptr: tl.tensor,
    row_count: tl.int64,
    location_count: tl.int64,
    term_count: tl.int32,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    store_sum_gradients(grad_terms_ptr, weight_sums_ptr, grad_sums_ptr, term_count)
    row = get_block_offsets(BLOCK_ROWS)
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
    in_bounds, mask, corner_offsets = row < row_count, valid[:, None], _get_corner_offsets(row)
    grad_dice_loss = tl.where(valid, load_sum_gradient(grad_terms_ptr, weight_sums_ptr, _MASK_TERM), 0.0)
    tl.store(grad_dice_losses_ptr + row, grad_dice_loss, mask=in_bounds)

    _, low, high = _load_predicted_boxes(box_distances_ptr, origins_ptr, row, valid)
    target_low = tl.load(target_boxes_ptr + corner_offsets, mask=mask, other=0.0)
    target_high = tl.load(target_boxes_ptr + corner_offsets + 2, mask=mask, other=0.0)
    overlap_size, enclosing_size, intersection, union, enclosing = _compare_boxes(
        low, high, target_low, target_high
    )

    # Derivatives of the GIoU loss with respect to the three areas, then to the three sizes.
    inverse_union, inverse_enclosing = 1 / tl.maximum(union, _EPSILON), 1 / tl.maximum(enclosing, _EPSILON)
    grad_union = tl.where(union < _EPSILON, 0.0, intersection * inverse_union * inverse_union)
    grad_union -= inverse_enclosing
    grad_intersection = -inverse_union - grad_union
    grad_enclosing = tl.where(enclosing < _EPSILON, 0.0, union * inverse_enclosing * inverse_enclosing)
    grad_size = grad_union[:, None] * _swap_axes(high - low)
    grad_overlap_size = grad_intersection[:, None] * _swap_axes(tl.maximum(overlap_size, 0.0))
    grad_overlap_size = tl.where(overlap_size < 0, 0.0, grad_overlap_size)
    grad_enclosing_size = grad_enclosing[:, None] * _swap_axes(enclosing_size)

    centerness = tl.load(centerness_ptr + row, mask=valid, other=0.0)
    grad_loss = (centerness * load_sum_gradient(grad_terms_ptr, weight_sums_ptr, _BOX_TERM))[:, None]
    grad_low = grad_size + _select_side_gradient(target_low - low, grad_overlap_size, grad_enclosing_size)
    grad_high = grad_size + _select_side_gradient(high - target_high, grad_overlap_size, grad_enclosing_size)
    tl.store(grad_box_distances_ptr + corner_offsets, grad_loss * grad_low, mask=in_bounds[:, None])
    tl.store(grad_box_distances_ptr + corner_offsets + 2, grad_loss * grad_high, mask=in_bounds[:, None])
