"""The contract between the ops and the kernel backends.

The ops validate the arguments and allocate the outputs, which are the trailing parameters of a function that
returns None. csrc/cpu/kernels.h documents the shapes, dtypes and strides. Parameters are positional-only,
because the native modules accept no keywords.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from cpseg_fast.ops.common.sampling import Sampling
    from cpseg_fast.structures import RLE, PolarTargets, Polygons
    from cpseg_fast.structures.mask_heads import MaskHeads
    from cpseg_fast.structures.pyramid import Level

# (height, width)
type Size = tuple[int, int]
# An RLE's (bounds, starts), followed on a GPU backend by their host copies.
type Runs = tuple[Tensor, ...]


class CoreKernels(Protocol):
    """The kernels of the core ops, which the C++, Triton and CUDA backends all implement."""

    def polar_encode(
        self,
        polygons: Polygons,
        origins: Tensor,
        instance: Tensor,
        distances: Tensor,
        offsets: Tensor | None,
        /,
    ) -> None: ...

    def polar_targets(
        self,
        polygons: Polygons,
        labels: Tensor,
        image_index: Tensor,
        crowd: Tensor | None,
        levels: Sequence[Level],
        radius: float,
        ensure_positive: bool,
        out: PolarTargets,
        /,
    ) -> None: ...

    def polar_iou_loss(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None,
        avg_factor: Tensor | None,
        divisor: float,
        reduce: bool,
        loss: Tensor,
        /,
    ) -> None: ...

    def polar_iou_loss_backward(
        self,
        grad: Tensor,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None,
        avg_factor: Tensor | None,
        divisor: float,
        grad_pred: Tensor,
        /,
    ) -> None: ...

    def rasterize(self, shapes: Polygons | Tensor, masks: Tensor, /) -> None: ...

    def rasterize_rle(self, shapes: Polygons | Tensor, size: Size, /) -> Runs: ...

    def fuse_masks(
        self,
        shapes: Polygons | Tensor,
        labels: Tensor,
        semantic: Tensor,
        sampling: Sampling,
        min_size: float,
        masks: Tensor,
        /,
    ) -> None: ...

    def fuse_masks_rle(
        self,
        shapes: Polygons | Tensor,
        labels: Tensor,
        semantic: Tensor,
        sampling: Sampling,
        min_size: float,
        size: Size,
        /,
    ) -> Runs: ...


class Kernels(CoreKernels, Protocol):
    """The kernels that both the C++ and the Triton backend implement."""

    def encode_rle(self, masks: Tensor, /) -> Runs: ...

    def logits_to_rle(
        self, logits: Tensor, boxes: Tensor | None, sampling: Sampling, size: Size, /
    ) -> Runs: ...

    def logits_to_masks(
        self, logits: Tensor, boxes: Tensor | None, sampling: Sampling, masks: Tensor, /
    ) -> None: ...

    def prototypes_to_rle(
        self, prototypes: Tensor, coefficients: Tensor, boxes: Tensor, sampling: Sampling, size: Size, /
    ) -> Runs: ...

    def prototypes_to_masks(
        self, prototypes: Tensor, coefficients: Tensor, boxes: Tensor, sampling: Sampling, masks: Tensor, /
    ) -> None: ...

    def paste_masks_rle(
        self, probabilities: Tensor, boxes: Tensor, threshold: float, integer_boxes: bool, size: Size, /
    ) -> Runs: ...

    def paste_masks(
        self, probabilities: Tensor, boxes: Tensor, threshold: float, integer_boxes: bool, masks: Tensor, /
    ) -> None: ...

    def mask_iou(self, a: RLE, b: RLE, crowd: Tensor | None, ious: Tensor, /) -> None: ...

    def box_nms(self, boxes: Tensor, order: Tensor, labels: Tensor | None, threshold: float, /) -> Tensor: ...

    def mask_nms(self, masks: RLE, order: Tensor, labels: Tensor | None, threshold: float, /) -> Tensor: ...

    def dynamic_mask_head(self, heads: MaskHeads, logits: Tensor, /) -> None: ...

    def dynamic_mask_head_backward(
        self, heads: MaskHeads, grad: Tensor, grad_features: Tensor, grad_params: Tensor, /
    ) -> None: ...

    def dynamic_mask_dice_loss(
        self,
        heads: MaskHeads,
        targets: Tensor,
        target_index: Tensor,
        upsample: int,
        loss: Tensor,
        sums: Tensor,
        /,
    ) -> None: ...

    def dynamic_mask_dice_loss_backward(
        self,
        heads: MaskHeads,
        targets: Tensor,
        target_index: Tensor,
        upsample: int,
        sums: Tensor,
        grad: Tensor,
        grad_features: Tensor,
        grad_params: Tensor,
        /,
    ) -> None: ...

    def extreme_decode(
        self,
        heatmaps: Tensor,
        offsets: Tensor | None,
        k: int,
        peak_threshold: float,
        center_threshold: float,
        aggregation: float,
        center_weight: float,
        points: Tensor,
        scores: Tensor,
        labels: Tensor,
        /,
    ) -> None: ...

    def extreme_targets(
        self,
        points: Tensor,
        labels: Tensor,
        image_index: Tensor,
        crowd: Tensor | None,
        stride: float,
        min_overlap: float,
        min_radius: int,
        cornernet_radius: bool,
        heatmaps: Tensor,
        cells: Tensor,
        offsets: Tensor,
        valid: Tensor,
        /,
    ) -> None: ...

    def heatmap_focal_loss(self, logits: Tensor, targets: Tensor, loss: Tensor, /) -> None: ...

    def heatmap_focal_loss_backward(
        self, grad: Tensor, logits: Tensor, targets: Tensor, grad_logits: Tensor, /
    ) -> None: ...

    def focal_loss(
        self, logits: Tensor, labels: Tensor, alpha: float, gamma: float, loss: Tensor, /
    ) -> None: ...

    def focal_loss_backward(
        self, grad: Tensor, logits: Tensor, labels: Tensor, alpha: float, gamma: float, grad_logits: Tensor, /
    ) -> None: ...

    def semantic_targets(
        self,
        polygons: Polygons,
        labels: Tensor,
        image_index: Tensor,
        crowd: Tensor | None,
        targets: Tensor,
        /,
    ) -> None: ...

    def crop_targets(
        self, targets: Tensor, boxes: Tensor, labels: Tensor, image_index: Tensor, cropped: Tensor, /
    ) -> None: ...

    def semantic_loss(self, logits: Tensor, targets: Tensor, loss: Tensor, cells: Tensor, /) -> None: ...

    def semantic_loss_backward(
        self, grad: Tensor, logits: Tensor, targets: Tensor, grad_logits: Tensor, /
    ) -> None: ...

    def soft_rasterize(self, contours: Tensor, boxes: Tensor, softness: float, masks: Tensor, /) -> None: ...

    def soft_rasterize_backward(
        self, grad: Tensor, contours: Tensor, boxes: Tensor, softness: float, grad_contours: Tensor, /
    ) -> None: ...

    def contour_dice_loss(
        self,
        contours: Tensor,
        boxes: Tensor,
        targets: Tensor,
        weight: Tensor | None,
        softness: float,
        loss: Tensor,
        gradients: Tensor | None,
        /,
    ) -> None:
        """`gradients` [N,K,2] is zeroed, and receives the gradient of each loss at its contour."""

    def prototype_mask_loss(
        self,
        prototypes: Tensor,
        coefficients: Tensor,
        boxes: Tensor,
        image_index: Tensor,
        targets: Tensor,
        target_index: Tensor,
        is_label_image: bool,
        loss: Tensor,
        /,
    ) -> None: ...

    def prototype_mask_loss_backward(
        self,
        grad: Tensor,
        prototypes: Tensor,
        coefficients: Tensor,
        boxes: Tensor,
        image_index: Tensor,
        targets: Tensor,
        target_index: Tensor,
        is_label_image: bool,
        grad_prototypes: Tensor,
        grad_coefficients: Tensor,
        /,
    ) -> None: ...

    def star_dist(self, labels: Tensor, itemsize: int, grid: Size, distances: Tensor, /) -> None: ...
