"""What the fused losses share: the class and quality terms, and the normalization of all terms.

The terms are, in order: the class term, the row terms, of which quality is the first, and optionally the
semantic term. A row kernel stores partial sums of shape [row terms,2,programs]: for each term the weighted
losses, then the weights.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import ceil_div, define_kernel, launch_kernel
from cpseg_fast.kernels.common.partial_sums import reduce_partial_sums
from cpseg_fast.kernels.common.primitives import get_block_offsets, round_to_dtype
from cpseg_fast.kernels.common.sigmoid_loss import compute_log1p
from cpseg_fast.kernels.focal_loss import compute_focal_partial_sums, focal_loss_backward
from cpseg_fast.structures import model_losses
from cpseg_fast.structures.model_losses import (
    FOCAL_ALPHA,
    FOCAL_GAMMA,
    CondInstLossInputs,
    ContourLossInputs,
    LossState,
)

MIN_CENTERNESS = tl.constexpr(model_losses.MIN_CENTERNESS)
MIN_NORMALIZER = tl.constexpr(model_losses.MIN_NORMALIZER)
CLASS_TERM, QUALITY_TERM = tl.constexpr(0), tl.constexpr(1)
_BLOCK_TERMS = tl.constexpr(8)
_BLOCK_LOCATIONS = tl.constexpr(1024)

type LossInputs = ContourLossInputs | CondInstLossInputs


def get_row_arguments(inputs: LossInputs, state: LossState) -> dict[str, Any]:
    """Return the keyword arguments that every row kernel takes, forward and backward."""
    return {
        "quality_logits_ptr": inputs.quality_logits,
        "valid_ptr": inputs.valid,
        "index_ptr": inputs.location_index,
        "centerness_ptr": state.centerness,
        "quality_targets_ptr": state.quality_targets,
        "row_count": len(inputs.valid),
    }


def reduce_terms(
    inputs: LossInputs, row_sums: Tensor, semantic_sums: Tensor | None, terms: Tensor, state: LossState
) -> None:
    """Compute the class term, and fill `terms` and `state.weight_sums` from all partial sums."""
    class_sums = compute_focal_partial_sums(
        inputs.class_logits, inputs.location_labels, FOCAL_ALPHA, FOCAL_GAMMA
    )
    launch_kernel(
        reduce_loss_terms_kernel,
        len(terms),
        class_sums_ptr=class_sums,
        row_sums_ptr=row_sums,
        semantic_sums_ptr=semantic_sums,
        terms_ptr=terms,
        weight_sums_ptr=state.weight_sums,
        class_sum_count=len(class_sums),
        row_sum_count=row_sums.shape[-1],
        semantic_sum_count=0 if semantic_sums is None else semantic_sums.shape[-1],
        row_term_count=len(row_sums),
    )


def launch_row_backward(
    kernel: Any,
    grad_terms: Tensor,
    inputs: LossInputs,
    state: LossState,
    grad_class_logits: Tensor,
    grad_quality_logits: Tensor,
    **arguments: Any,
) -> Tensor:
    """Launch a backward row kernel and the class term's backward pass.

    `arguments` holds the kernel's own parameters, `BLOCK_ROWS` among them. Returns the gradients of the
    terms' unnormalized sums, with shape [T].
    """
    grad_sums = torch.empty_like(grad_terms)
    location_count = inputs.location_labels.numel()
    row_program_count = ceil_div(len(inputs.valid), arguments["BLOCK_ROWS"])
    launch_kernel(
        kernel,
        max(row_program_count, ceil_div(location_count, _BLOCK_LOCATIONS.value), 1),
        **get_row_arguments(inputs, state),
        location_labels_ptr=inputs.location_labels,
        weight_sums_ptr=state.weight_sums,
        grad_terms_ptr=grad_terms,
        grad_sums_ptr=grad_sums,
        grad_quality_logits_ptr=grad_quality_logits,
        location_count=location_count,
        term_count=len(grad_sums),
        **arguments,
    )
    focal_loss_backward(
        grad_sums[CLASS_TERM.value],
        inputs.class_logits,
        inputs.location_labels,
        FOCAL_ALPHA,
        FOCAL_GAMMA,
        grad_class_logits,
    )
    return grad_sums


@triton.jit
def load_rows(valid_ptr: tl.tensor, index_ptr: tl.tensor, row: tl.tensor, row_count: tl.tensor) -> tl.tuple:
    """Return whether each row is a positive, and its index into the B * L locations, which is 0 if not."""
    valid = tl.load(valid_ptr + row, mask=row < row_count, other=0) != 0
    return valid, tl.load(index_ptr + row, mask=valid, other=0)


@triton.jit
def store_row_sums(row_sums_ptr: tl.tensor, TERM: tl.constexpr, loss: tl.tensor, weight: tl.tensor) -> None:
    """Store this program's sums of `weight * loss` and of `weight`. Rows of weight 0 may hold any loss."""
    sum_ptr = row_sums_ptr + 2 * (TERM - QUALITY_TERM) * tl.num_programs(0) + tl.program_id(0)
    tl.store(sum_ptr, tl.sum(tl.where(weight == 0, 0.0, weight * loss)))
    tl.store(sum_ptr + tl.num_programs(0), tl.sum(weight))


@triton.jit
def compute_quality_loss(
    quality_logits_ptr: tl.tensor, index: tl.tensor, valid: tl.tensor, target: tl.tensor
) -> tl.tensor:
    """Return each row's binary cross-entropy between its quality logit and `target`."""
    logit = tl.load(quality_logits_ptr + index, mask=valid, other=0.0).to(tl.float32)
    return tl.maximum(logit, 0.0) - logit * target + compute_log1p(tl.exp(-tl.abs(logit)))


@triton.jit
def load_sum_gradient(grad_terms_ptr: tl.tensor, weight_sums_ptr: tl.tensor, term: tl.tensor) -> tl.tensor:
    """Return the gradient of the unnormalized sum of `term`."""
    return tl.load(grad_terms_ptr + term) / tl.maximum(tl.load(weight_sums_ptr + term), MIN_NORMALIZER)


@triton.jit
def store_sum_gradients(
    grad_terms_ptr: tl.tensor, weight_sums_ptr: tl.tensor, grad_sums_ptr: tl.tensor, term_count: tl.tensor
) -> None:
    """Store every term's `load_sum_gradient`, for the dense backward kernels that are launched next."""
    if tl.program_id(0) == 0:
        term = tl.arange(0, _BLOCK_TERMS)
        grad_sum = load_sum_gradient(grad_terms_ptr, weight_sums_ptr, tl.minimum(term, term_count - 1))
        tl.store(grad_sums_ptr + term, grad_sum, mask=term < term_count)


@triton.jit
def store_quality_gradient(
    quality_logits_ptr: tl.tensor,
    location_labels_ptr: tl.tensor,
    grad_quality_logits_ptr: tl.tensor,
    location_count: tl.tensor,
    index: tl.tensor,
    valid: tl.tensor,
    target: tl.tensor,
    grad_sum: tl.tensor,
) -> None:
    """Scatter the gradients of this program's rows, and zero its block of negative locations.

    A location is either negative or the index of exactly one valid row, so the stores are disjoint.
    """
    logit = tl.load(quality_logits_ptr + index, mask=valid, other=0.0).to(tl.float32)
    grad_logit = grad_sum * (tl.sigmoid(logit) - target)
    grad_logit = round_to_dtype(grad_logit, grad_quality_logits_ptr.dtype.element_ty)
    tl.store(grad_quality_logits_ptr + index, grad_logit, mask=valid)
    location = get_block_offsets(_BLOCK_LOCATIONS)
    is_negative = tl.load(location_labels_ptr + location, mask=location < location_count, other=0) < 0
    tl.store(grad_quality_logits_ptr + location, tl.zeros(location.shape, tl.float32), mask=is_negative)


@triton.jit
def _store_term(
    loss_sums_ptr: tl.tensor,
    loss_sum_count: tl.tensor,
    partial_weights_ptr: tl.tensor,
    partial_weight_count: tl.tensor,
    terms_ptr: tl.tensor,
    weight_sums_ptr: tl.tensor,
) -> None:
    loss_sum = reduce_partial_sums(loss_sums_ptr, loss_sum_count).to(tl.float32)
    weight_sum = reduce_partial_sums(partial_weights_ptr, partial_weight_count).to(tl.float32)
    tl.store(terms_ptr + tl.program_id(0), loss_sum / tl.maximum(weight_sum, MIN_NORMALIZER))
    tl.store(weight_sums_ptr + tl.program_id(0), weight_sum)


@define_kernel()
def reduce_loss_terms_kernel(
    class_sums_ptr: tl.tensor,
    row_sums_ptr: tl.tensor,
    semantic_sums_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    weight_sums_ptr: tl.tensor,
    class_sum_count: tl.int32,
    row_sum_count: tl.int32,
    semantic_sum_count: tl.int32,
    row_term_count: tl.int32,
) -> None:
    """One program per term. The class term shares the quality term's weight sum, the number of positives."""
    term = tl.program_id(0)
    if term == CLASS_TERM:
        weights_ptr = row_sums_ptr + row_sum_count
        _store_term(class_sums_ptr, class_sum_count, weights_ptr, row_sum_count, terms_ptr, weight_sums_ptr)
    elif term <= row_term_count:
        losses_ptr = row_sums_ptr + 2 * (term - QUALITY_TERM) * row_sum_count
        weights_ptr = losses_ptr + row_sum_count
        _store_term(losses_ptr, row_sum_count, weights_ptr, row_sum_count, terms_ptr, weight_sums_ptr)
    elif semantic_sums_ptr is not None:
        weights_ptr = semantic_sums_ptr + semantic_sum_count
        _store_term(
            semantic_sums_ptr, semantic_sum_count, weights_ptr, semantic_sum_count, terms_ptr, weight_sums_ptr
        )
