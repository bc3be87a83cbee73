"""The Triton backend: the functions of csrc/cpu/kernels.h, with the same arguments.

This directory has no `__init__.py`. As a regular package, it would shadow Hugging Face's `kernels`, which
transformers imports, whenever Python runs from the repository's root.
"""

from cpseg_fast.kernels.box_nms import box_nms
from cpseg_fast.kernels.contour_dice_loss import contour_dice_loss
from cpseg_fast.kernels.dynamic_mask_dice_loss import dynamic_mask_dice_loss, dynamic_mask_dice_loss_backward
from cpseg_fast.kernels.dynamic_mask_head import dynamic_mask_head, dynamic_mask_head_backward
from cpseg_fast.kernels.encode_rle import encode_rle
from cpseg_fast.kernels.extreme_decode import extreme_decode
from cpseg_fast.kernels.extreme_targets import extreme_targets
from cpseg_fast.kernels.focal_loss import focal_loss, focal_loss_backward
from cpseg_fast.kernels.fuse_masks import fuse_masks, fuse_masks_rle
from cpseg_fast.kernels.heatmap_focal_loss import heatmap_focal_loss, heatmap_focal_loss_backward
from cpseg_fast.kernels.logits_to_rle import logits_to_masks, logits_to_rle
from cpseg_fast.kernels.mask_iou import mask_iou
from cpseg_fast.kernels.mask_nms import mask_nms
from cpseg_fast.kernels.paste_masks import paste_masks, paste_masks_rle
from cpseg_fast.kernels.polar_iou_loss import polar_iou_loss, polar_iou_loss_backward
from cpseg_fast.kernels.polar_labels import polar_encode, polar_targets
from cpseg_fast.kernels.prototype_mask_loss import prototype_mask_loss, prototype_mask_loss_backward
from cpseg_fast.kernels.prototypes_to_rle import prototypes_to_masks, prototypes_to_rle
from cpseg_fast.kernels.rasterize import rasterize, rasterize_rle
from cpseg_fast.kernels.semantic_loss import crop_targets, semantic_loss, semantic_loss_backward
from cpseg_fast.kernels.semantic_targets import semantic_targets
from cpseg_fast.kernels.soft_rasterize import soft_rasterize, soft_rasterize_backward
from cpseg_fast.kernels.star_dist import star_dist

__all__ = [
    "box_nms",
    "contour_dice_loss",
    "crop_targets",
    "dynamic_mask_dice_loss",
    "dynamic_mask_dice_loss_backward",
    "dynamic_mask_head",
    "dynamic_mask_head_backward",
    "encode_rle",
    "extreme_decode",
    "extreme_targets",
    "focal_loss",
    "focal_loss_backward",
    "fuse_masks",
    "fuse_masks_rle",
    "heatmap_focal_loss",
    "heatmap_focal_loss_backward",
    "logits_to_masks",
    "logits_to_rle",
    "mask_iou",
    "mask_nms",
    "paste_masks",
    "paste_masks_rle",
    "polar_encode",
    "polar_iou_loss",
    "polar_iou_loss_backward",
    "polar_targets",
    "prototype_mask_loss",
    "prototype_mask_loss_backward",
    "prototypes_to_masks",
    "prototypes_to_rle",
    "rasterize",
    "rasterize_rle",
    "semantic_loss",
    "semantic_loss_backward",
    "semantic_targets",
    "soft_rasterize",
    "soft_rasterize_backward",
    "star_dist",
]
