"""The label assignment, output layers and score losses that the dense models share."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

from cpseg_fast import PolarTargets, focal_loss, polar_targets
from cpseg_fast.models.batch import Batch
from cpseg_fast.models.dense import DenseModel, DenseOutputs
from cpseg_fast.models.losses import ops
from cpseg_fast.models.losses.normalizers import compute_normalizer, renormalize_over_ranks
from cpseg_fast.structures.model_losses import (
    FOCAL_ALPHA,
    FOCAL_GAMMA,
    CondInstLossInputs,
    ContourLossInputs,
    LossState,
    OutputLayerInputs,
)


def assign_locations(
    model: DenseModel, batch: Batch, rays: int, mode: Literal["ray", "sector"]
) -> PolarTargets:
    """Return the `polar_targets` of `batch` on the model's pyramid."""
    config, (batch_size, _, height, width) = model.config, batch.images.shape
    return polar_targets(
        batch.polygons,
        batch.labels,
        batch.image_index,
        batch_size,
        (height, width),
        strides=config.strides,
        size_bounds=tuple(config.reach * stride for stride in config.strides[:-1]),
        radius=config.radius,
        rays=rays,
        mode=mode,
        crowd=batch.crowd,
        ensure_positive=True,
    )


def compute_score_losses(
    model: DenseModel, outputs: DenseOutputs, targets: PolarTargets, centerness: Tensor, iou: Tensor
) -> dict[str, Tensor]:
    """Return the class and quality terms. `centerness` and `iou` are [M], one for each row of `targets`."""
    positive_count = compute_normalizer(targets.valid)
    quality_target = centerness if model.config.quality == "centerness" else iou.detach()
    logits = outputs.quality.flatten().index_select(0, targets.index).float()
    quality_loss = F.binary_cross_entropy_with_logits(
        logits, quality_target, targets.valid.float(), reduction="sum"
    )
    class_loss = focal_loss(outputs.classes, targets.labels, alpha=FOCAL_ALPHA, gamma=FOCAL_GAMMA)
    return {"class": class_loss / positive_count, "quality": quality_loss / positive_count}


def apply_fused_output_layers(
    model: DenseModel,
    outputs: DenseOutputs,
    targets: PolarTargets,
    length_layer: nn.Linear,
    linear_layer: nn.Linear | None,
) -> tuple[Tensor, Tensor]:
    """Return the predictions [M,K1+K2] at the rows of `targets`, and the rows' strides [M].

    The first K1 columns are the lengths in pixels that `length_layer` predicts, and the others are the
    outputs of `linear_layer`.
    """
    weight = length_layer.weight
    inputs = OutputLayerInputs(
        features=outputs.features,
        length_weight=weight,
        length_bias=length_layer.bias,
        linear_weight=weight.new_empty((0, weight.shape[1])) if linear_layer is None else linear_layer.weight,
        linear_bias=weight.new_empty(0) if linear_layer is None else linear_layer.bias,
        level_scales=model.level_scales,
        level_strides=model.strides,
        location_levels=outputs.levels,
        valid=targets.valid,
        location_index=targets.index,
    )
    predictions, _, row_strides = ops.output_layers(*inputs)
    return predictions, row_strides


def compute_fused_terms(inputs: ContourLossInputs | CondInstLossInputs) -> tuple[dict[str, Tensor], Tensor]:
    """Run the fused loss op of `inputs`. Returns the terms by name, and each row's centerness [M]."""
    op = ops.contour_losses if isinstance(inputs, ContourLossInputs) else ops.condinst_losses
    terms, *state_fields = op(*inputs)
    state = LossState(*state_fields)
    terms = renormalize_over_ranks(terms, state.weight_sums)
    return dict(zip(inputs.get_term_names(), terms.unbind(), strict=True)), state.centerness
