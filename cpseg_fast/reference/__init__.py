"""Reference implementations of the ops in plain PyTorch, against which the kernels are tested.

Each function has the parameters and the result of the public op of the same name, but does not validate its
arguments.
"""

from cpseg_fast.reference.box_nms import box_nms
from cpseg_fast.reference.contour_dice_loss import contour_dice_loss
from cpseg_fast.reference.dynamic_mask_dice_loss import dynamic_mask_dice_loss
from cpseg_fast.reference.dynamic_mask_head import dynamic_mask_head
from cpseg_fast.reference.encode_rle import encode_rle
from cpseg_fast.reference.extreme_decode import extreme_decode
from cpseg_fast.reference.extreme_targets import extreme_targets
from cpseg_fast.reference.focal_loss import focal_loss
from cpseg_fast.reference.fuse_masks import fuse_masks, fuse_masks_rle
from cpseg_fast.reference.heatmap_focal_loss import heatmap_focal_loss
from cpseg_fast.reference.logits_to_rle import logits_to_masks, logits_to_rle
from cpseg_fast.reference.mask_iou import mask_iou
from cpseg_fast.reference.mask_nms import mask_nms
from cpseg_fast.reference.paste_masks import paste_masks, paste_masks_rle
from cpseg_fast.reference.polar_iou_loss import polar_iou_loss
from cpseg_fast.reference.polar_labels import polar_decode, polar_encode, polar_targets
from cpseg_fast.reference.prototype_mask_loss import prototype_mask_loss
from cpseg_fast.reference.prototypes_to_rle import prototypes_to_masks, prototypes_to_rle
from cpseg_fast.reference.rasterize import rasterize, rasterize_rle
from cpseg_fast.reference.semantic_loss import semantic_loss
from cpseg_fast.reference.semantic_targets import semantic_targets
from cpseg_fast.reference.soft_rasterize import soft_rasterize
from cpseg_fast.reference.star_dist import star_dist

__all__ = [
    "box_nms",
    "contour_dice_loss",
    "dynamic_mask_dice_loss",
    "dynamic_mask_head",
    "encode_rle",
    "extreme_decode",
    "extreme_targets",
    "focal_loss",
    "fuse_masks",
    "fuse_masks_rle",
    "heatmap_focal_loss",
    "logits_to_masks",
    "logits_to_rle",
    "mask_iou",
    "mask_nms",
    "paste_masks",
    "paste_masks_rle",
    "polar_decode",
    "polar_encode",
    "polar_iou_loss",
    "polar_targets",
    "prototype_mask_loss",
    "prototypes_to_masks",
    "prototypes_to_rle",
    "rasterize",
    "rasterize_rle",
    "semantic_loss",
    "semantic_targets",
    "soft_rasterize",
    "star_dist",
]
