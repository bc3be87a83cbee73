"""Masks from extreme points, computed from only the regions of an image that contain points."""

import numpy as np
import torch
from torch import Tensor

from cpseg_fast import RLE
from cpseg_fast.data.intensity import measure_image
from cpseg_fast.engine.inference.batching import build_network_input, get_resize_info
from cpseg_fast.engine.inference.detector import Detector
from cpseg_fast.engine.inference.scales import find_alternative_resizing
from cpseg_fast.engine.inference.tiles import CONTEXT_PIXELS, Tile
from cpseg_fast.engine.training.distributed import use_device

POINT_TOLERANCE = 8  # pixels by which an extreme point may lie outside the image
MARGIN_FRACTION = 0.25  # of an object's box; at least the margin of the refiner's crop


@torch.no_grad()
def refine_masks(detector: Detector, image: Tensor, points: Tensor) -> RLE:
    """Return a CPU mask for each four `points` ([4,2] or [N,4,2]) in the pixels of the [C,H,W] `image`."""
    if points.ndim > 3 or points.shape[-2:] != (4, 2):
        raise ValueError(f"points must have shape [4, 2] or [N, 4, 2], not {list(points.shape)}")
    model, layout, points = detector.model.eval(), detector.layout, points.reshape(-1, 4, 2)
    resize_info = get_resize_info(image, model.config)
    size = height, width = resize_info.original_size
    if not ((points >= -POINT_TOLERANCE) & (points <= torch.tensor([width, height]) + POINT_TOLERANCE)).all():
        raise ValueError(f"points must be (x, y) on the image, which is {width} wide and {height} high")

    low, high = points.amin(1).numpy(), points.amax(1).numpy()
    alternative = find_alternative_resizing(resize_info, detector.image_scales)
    if alternative and len(points):  # the finer scale, if the objects are no larger there than in training
        coarse, fine = sorted([resize_info, alternative], key=lambda info: info.input_size)
        resize_info = fine if np.median((high - low) / fine.get_ratios()) <= layout.overlap else coarse

    ratios = np.array(resize_info.get_ratios())
    if not len(points):  # the model still raises if it has no refiner
        groups = [(np.arange(0), Tile.from_box([0, 0, 1, 1], resize_info))]
    elif not layout.needs_tiles(resize_info):
        groups = [(np.arange(len(points)), Tile.from_box([0, 0, width, height], resize_info))]
    else:
        cells = np.unique((low + high) // (2 * layout.size * ratios), axis=0, return_inverse=True)[1]
        margins = MARGIN_FRACTION * (high - low) + CONTEXT_PIXELS * ratios
        groups = [
            (
                rows,
                Tile.from_box([*(low - margins)[rows].min(0), *(high + margins)[rows].max(0)], resize_info),
            )
            for rows in np.split(cells.argsort(kind="stable"), np.bincount(cells).cumsum()[:-1])
        ]

    mappings, batches = [measure_image(image, model.config)], []
    for rows, tile in groups:
        info, corner = tile.get_resize_info(), torch.from_numpy(tile.get_box()[:2])
        # The refiner was trained on crops of resized images.
        tile_points = (points[rows] - corner) / torch.tensor(info.get_ratios())
        with use_device(detector.device):
            network_input = build_network_input(
                [tile.crop_image(image)], info.input_size, model.config, detector.device, mappings
            )
            masks = model.refine_masks(network_input, tile_points.to(detector.device), info).to("cpu")
        batches.append(tile.translate_masks(masks, size))
    return RLE.cat(batches)[np.concatenate([rows for rows, _ in groups]).argsort()]
