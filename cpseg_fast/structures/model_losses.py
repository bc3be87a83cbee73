"""The constants of the dense models' losses, and the arguments of their fused ops.

B is the batch size, L the number of locations per image, and M the number of rows of a `PolarTargets`, from
which `location_labels`, `valid`, `location_index`, `instance` and `origins` come. Differentiable fields come
first.
"""

from typing import NamedTuple

from torch import Tensor

FOCAL_ALPHA, FOCAL_GAMMA = 0.25, 2.0
MIN_CENTERNESS = 0.1  # keeps a nonzero weight for a positive on or outside its instance's outline
MIN_NORMALIZER = MIN_CENTERNESS  # the smallest weight sum of a batch that has a positive
MAX_MISS_DISTANCE = 1e-5  # a target distance up to this marks a ray or sector without an intersection
GIOU_EPSILON = 1e-6  # lower bound of the divisors of the box centerness and the GIoU


class OutputLayerInputs(NamedTuple):
    """Two linear layers of input width W, to be applied to the features of the positive locations."""

    features: Tensor  # [B,L,D]
    length_weight: Tensor  # [K1,W]; reads the first W features, and its outputs become lengths in pixels
    length_bias: Tensor  # [K1]
    linear_weight: Tensor  # [K2,W]; reads the last W features. K2 may be 0
    linear_bias: Tensor  # [K2]
    level_scales: Tensor  # [levels]
    level_strides: Tensor  # [levels]
    location_levels: Tensor  # [L]
    valid: Tensor  # [M]
    location_index: Tensor  # [M]


class OutputLayerGradients(NamedTuple):
    """The gradients of the differentiable fields of `OutputLayerInputs`."""

    features: Tensor
    length_weight: Tensor
    length_bias: Tensor
    linear_weight: Tensor
    linear_bias: Tensor
    level_scales: Tensor


class ContourLossInputs(NamedTuple):
    """The predictions and targets of the contour model or PolarMask, with K rays."""

    class_logits: Tensor  # [B,L,C]
    quality_logits: Tensor  # [B,L]
    predictions: Tensor  # [M,K] distances, or [M,2K] with the angle offsets after them
    semantic_logits: Tensor  # [B,C,h,w]; empty without a semantic map
    location_labels: Tensor  # [B,L]
    valid: Tensor  # [M]
    location_index: Tensor  # [M]
    origins: Tensor  # [M,2]
    target_distances: Tensor  # [M,K]
    target_offsets: Tensor | None  # [M,K]
    semantic_targets: Tensor | None  # [B,C,h,w]
    iou_quality: bool  # whether the quality target is the IoU rather than the centerness
    offset_weight: float
    semantic_crop: bool
    semantic_margin: float
    map_stride: int

    def get_term_names(self) -> list[str]:
        """Return the names of the loss terms, in the order of the op's output."""
        offset = [] if self.target_offsets is None else ["offset"]
        semantic = [] if self.semantic_targets is None else ["semantic"]
        return ["class", "quality", "distance", *offset, *semantic]


class CondInstLossInputs(NamedTuple):
    """The predictions and targets of CondInst."""

    class_logits: Tensor  # [B,L,C]
    quality_logits: Tensor  # [B,L]
    box_distances: Tensor  # [M,4], from the origin to the left, top, right and bottom side
    dice_losses: Tensor  # [M]
    location_labels: Tensor  # [B,L]
    valid: Tensor  # [M]
    location_index: Tensor  # [M]
    origins: Tensor  # [M,2]
    instance: Tensor  # [M]
    points: Tensor  # this field and the next three are those of the instances' `Polygons`
    part_starts: Tensor
    instance_starts: Tensor
    holes: Tensor
    iou_quality: bool  # whether the quality target is the mask IoU rather than the centerness

    def get_term_names(self) -> list[str]:
        """Return the names of the loss terms, in the order of the op's output."""
        return ["class", "quality", "box", "mask"]


class LossState(NamedTuple):
    """The non-differentiable outputs of a fused loss op with T terms, which its backward pass reads."""

    weight_sums: Tensor  # [T], of this rank alone; each term is divided by `max(weight_sums, MIN_NORMALIZER)`
    centerness: Tensor  # [M], 0 in padding rows
    quality_targets: Tensor  # [M]
    shape_targets: Tensor  # the cropped semantic targets [B,C,h,w], or CondInst's target boxes [M,4]
