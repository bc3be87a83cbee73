"""The contour model's fused losses on the C++ backend, with the functions of `kernels.model_losses`."""

import torch
from torch import Tensor

from cpseg_fast import _native
from cpseg_fast.structures.model_losses import (
    FOCAL_ALPHA,
    FOCAL_GAMMA,
    MIN_NORMALIZER,
    ContourLossInputs,
    LossState,
)


def compute_losses(inputs: ContourLossInputs, terms: Tensor, state: LossState) -> None:
    """Fill `terms` [T] and `state`."""
    is_cropped = inputs.semantic_targets is not None and inputs.semantic_crop
    boxes = terms.new_empty((len(inputs.valid), 4)) if is_cropped else None
    row_sums, loss = terms.new_empty(5), terms.new_empty(())
    _native.cpu.contour_row_losses(inputs, state.centerness, state.quality_targets, boxes, row_sums)
    quality_sum, distance_sum, offset_sum, positive_count, centerness_sum = row_sums.tolist()
    _native.cpu.focal_loss(*_get_focal_arguments(inputs), loss)
    sums = [(loss.item(), positive_count), (quality_sum, positive_count), (distance_sum, centerness_sum)]
    if inputs.target_offsets is not None:
        sums.append((offset_sum, centerness_sum))
    if inputs.semantic_targets is not None:
        cropped, cell_count = state.shape_targets, terms.new_empty(())
        if is_cropped:
            index = inputs.location_index.numpy()
            labels = inputs.location_labels.numpy().ravel()[index] * inputs.valid.numpy()
            image_index = index // inputs.location_labels.shape[1]
            _native.cpu.crop_targets(inputs.semantic_targets, boxes, labels, image_index, cropped.fill_(-1))
        else:
            cropped.copy_(inputs.semantic_targets)
        _native.cpu.semantic_loss(inputs.semantic_logits.view(-1), cropped, loss, cell_count)
        sums.append((loss.item(), cell_count.item()))
    terms.numpy()[:] = [total / max(weight, MIN_NORMALIZER) for total, weight in sums]
    state.weight_sums.numpy()[:] = [weight for _, weight in sums]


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
    grad_sums = torch.div(grad_terms, state.weight_sums.clamp(min=MIN_NORMALIZER)).detach().numpy()
    _native.cpu.focal_loss_backward(grad_sums, *_get_focal_arguments(inputs), grad_class_logits)
    _native.cpu.contour_row_losses_backward(
        grad_sums[1:], inputs, state.centerness, state.quality_targets, grad_quality_logits, grad_predictions
    )
    if inputs.semantic_targets is not None:
        logits = inputs.semantic_logits.view(-1)
        _native.cpu.semantic_loss_backward(
            grad_sums[-1:], logits, state.shape_targets, grad_semantic_logits.zero_()
        )


def _get_focal_arguments(inputs: ContourLossInputs) -> tuple[Tensor, Tensor, float, float]:
    return inputs.class_logits.flatten(0, 1), inputs.location_labels, FOCAL_ALPHA, FOCAL_GAMMA
