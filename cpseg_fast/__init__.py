"""Fused, exact ops for contour-based instance segmentation."""

from typing import TYPE_CHECKING, Any

from cpseg_fast import integrations, reference
from cpseg_fast._dispatch.backends import backend_status, use_backend
from cpseg_fast.ops.box_nms import box_nms
from cpseg_fast.ops.contour_dice_loss import contour_dice_loss
from cpseg_fast.ops.dynamic_mask_dice_loss import dynamic_mask_dice_loss
from cpseg_fast.ops.dynamic_mask_head import dynamic_mask_head
from cpseg_fast.ops.encode_rle import encode_rle
from cpseg_fast.ops.extreme_decode import extreme_decode
from cpseg_fast.ops.extreme_geometry import extreme_points, octagon, suppress_ghosts
from cpseg_fast.ops.extreme_targets import extreme_targets
from cpseg_fast.ops.focal_loss import focal_loss
from cpseg_fast.ops.fuse_masks import fuse_masks, fuse_masks_rle
from cpseg_fast.ops.heatmap_focal_loss import heatmap_focal_loss
from cpseg_fast.ops.logits_to_rle import logits_to_masks, logits_to_rle
from cpseg_fast.ops.mask_iou import mask_iou
from cpseg_fast.ops.mask_nms import mask_nms
from cpseg_fast.ops.paste_masks import paste_masks, paste_masks_rle
from cpseg_fast.ops.polar_iou_loss import polar_iou_loss
from cpseg_fast.ops.polar_labels import polar_decode, polar_encode, polar_targets
from cpseg_fast.ops.prototype_mask_loss import prototype_mask_loss
from cpseg_fast.ops.prototypes_to_rle import prototypes_to_masks, prototypes_to_rle
from cpseg_fast.ops.rasterize import rasterize, rasterize_rle
from cpseg_fast.ops.semantic_loss import semantic_loss
from cpseg_fast.ops.semantic_targets import semantic_targets
from cpseg_fast.ops.soft_rasterize import soft_rasterize
from cpseg_fast.ops.star_dist import star_dist
from cpseg_fast.structures import RLE, ExtremeTargets, PolarTargets, Polygons, locations

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from os import PathLike

    import torch

    from cpseg_fast.engine.predict import Predictor
    from cpseg_fast.engine.run import Run

# setuptools parses this literal for the package metadata, without importing the package.
__version__ = "0.1.0"

__all__ = [
    "RLE",
    "ExtremeTargets",
    "PolarTargets",
    "Polygons",
    "backend_status",
    "box_nms",
    "contour_dice_loss",
    "dynamic_mask_dice_loss",
    "dynamic_mask_head",
    "encode_rle",
    "extreme_decode",
    "extreme_points",
    "extreme_targets",
    "focal_loss",
    "fuse_masks",
    "fuse_masks_rle",
    "heatmap_focal_loss",
    "integrations",
    "load",
    "locations",
    "logits_to_masks",
    "logits_to_rle",
    "mask_iou",
    "mask_nms",
    "octagon",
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
    "reference",
    "semantic_loss",
    "semantic_targets",
    "soft_rasterize",
    "star_dist",
    "suppress_ghosts",
    "train",
    "use_backend",
]


def load(
    run: "str | PathLike[str]", device: "str | torch.device | None" = None, **settings: Any
) -> "Predictor":
    """Open a run directory for prediction. Requires the `[train]` extra, which is imported on first use.

    Args:
        run: Path of a run directory that `cpseg-fast train` wrote.
        device: Device of the model. None selects a GPU if one is available.
        **settings: Overrides of the run's `Config` fields, such as `score_threshold=0.3`, or `scale=0.5`
            for another magnification; and `tile_size`, the largest side of the network's input.

    Returns:
        A `Predictor` for the run's model.

    Raises:
        ModuleNotFoundError: If the `[train]` extra is not installed.
        ValueError: If `run` is not a readable run directory, or if a setting is invalid.

    Example:
        >>> predictor = cpseg_fast.load(run_directory, "cpu", score_threshold=0.3)
        >>> predictor.predict(np.zeros((48, 64, 3), np.uint8)).masks.size
        (48, 64)
    """
    from cpseg_fast.engine.predict import Predictor

    return Predictor.open(run, device, **settings)


def train(
    images: "str | PathLike[str] | None" = None,
    annotations: "str | PathLike[str] | None" = None,
    out: "str | PathLike[str] | None" = None,
    *,
    dataset: Any = None,
    classes: "Sequence[str] | None" = None,
    callbacks: "Iterable[Callable[[dict[str, float]], object]]" = (),
    **settings: Any,
) -> "Run":
    """Train a model, as `cpseg-fast train` does. Requires the `[train]` extra, imported on first use.

    Args:
        images: The directory that contains the images. A YOLO dataset needs none.
        annotations: A COCO file, a directory of label images, or the `data.yaml` of a YOLO dataset.
        out: The run directory to create.
        dataset: In place of `images` and `annotations`, a map-style dataset of `(image, target)`. A target
            has `"labels"` `[N]`, and bool `"masks"` `[N,H,W]` or `"polygons"`. Images are read as they are
            needed. A random transform is drawn once for each item.
        classes: The names that the labels of `dataset` index.
        callbacks: Each is called with every logged dict of metrics, in the main process.
        **settings: The command's other options, with underscores, such as `minutes=5`, `model="condinst"`,
            `val_annotations` or `resume=True`; and `val_dataset`, which is like `dataset`.

    Returns:
        The finished run, with `directory`, `classes`, `config` and `read_log()`. `load` accepts it.

    Raises:
        ModuleNotFoundError: If the `[train]` extra is not installed.
        TypeError: If a setting is unknown or has another type, or if the data arguments conflict.
        ValueError: If the data or a setting is invalid, if `out` holds a run that cannot be continued with
            these arguments or that another process is writing, or if training diverges.

    Example:
        >>> mask = torch.nn.functional.pad(torch.ones(1, 16, 16), (8, 8, 8, 8))
        >>> items = [(mask, {"masks": mask > 0, "labels": [0]})]
        >>> run = cpseg_fast.train(dataset=items, classes=["square"], out="squares", steps=2, device="cpu")
        Training data: 1 images, 1 objects, 1 classes...
        >>> cpseg_fast.load(run).classes
        ['square']
    """
    from cpseg_fast.engine.train import train

    return train(images, annotations, out, dataset=dataset, classes=classes, callbacks=callbacks, **settings)
