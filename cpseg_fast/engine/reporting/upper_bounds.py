"""The best masks that each representation can express at a run's input scale."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from cpseg_fast import (
    RLE,
    Polygons,
    extreme_points,
    mask_iou,
    octagon,
    polar_decode,
    polar_encode,
    rasterize_rle,
    semantic_targets,
)
from cpseg_fast.config import Config
from cpseg_fast.data.dataset import Dataset
from cpseg_fast.data.images import compute_input_size
from cpseg_fast.models import ResizeInfo
from cpseg_fast.models.contour import fuse_contours

FUSED_SECTORS, DENSE_MASKS = "sectors, fused", "dense masks"
REPRESENTATIONS = ("octagons", "rays", "sectors", FUSED_SECTORS, DENSE_MASKS)
IOU_BLOCK_SIZE = 256  # masks along each side of one IoU matrix
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)  # COCO's
# `estimate_upper_bounds` fits the objects in a few windows. The side is in pixels of the network's input.
WINDOW_COUNT, WINDOW_SIDE, MAX_WINDOW_OBJECTS = 32, 512, 16
# CondInst is advised if contours lose this much AP to dense masks, and still this much after any fusion.
MIN_CONTOUR_GAP, MIN_FUSED_GAP = 15, 4


def fit_representations(
    polygons: Polygons,
    labels: Tensor,
    resize_info: ResizeInfo,
    config: Config,
    names: Sequence[str] = REPRESENTATIONS,
) -> dict[str, RLE]:
    """Return each named representation's masks of one image's N objects, at the image's original size.

    If resizing shrinks the image, they are fitted to the pixels that each object covers after it.
    """
    size, ratios = resize_info.original_size, polygons.points.new_tensor(resize_info.get_ratios())
    resized = replace(polygons, points=polygons.points / ratios)
    if resize_info.input_size < size:
        traced = rasterize_rle(resized, resize_info.input_size).to_polygons()
        polygons = replace(traced, points=traced.points * ratios)
    centroids, index = polygons.centroids().float(), torch.arange(len(polygons))

    def fit_contours(mode: Literal["ray", "sector"]) -> Tensor:
        return polar_decode(centroids, *polar_encode(polygons, centroids, index, rays=config.rays, mode=mode))

    def fuse_sectors() -> RLE:
        planes = torch.zeros_like(labels) if config.class_agnostic_map else labels
        present_labels, channels = planes.unique(return_inverse=True)
        semantic = _make_ideal_map(resized, channels, len(present_labels), resize_info, config)
        return fuse_contours(fit_contours("sector"), channels, semantic, resize_info, config)

    functions: dict[str, Callable[[], RLE]] = {
        "octagons": lambda: rasterize_rle(octagon(extreme_points(polygons)), size),
        "rays": lambda: rasterize_rle(fit_contours("ray"), size),
        "sectors": lambda: rasterize_rle(fit_contours("sector"), size),
        FUSED_SECTORS: fuse_sectors,
        DENSE_MASKS: lambda: rasterize_rle(polygons, size),
    }
    return {name: functions[name]() for name in names}


def compute_paired_ious(a: RLE, b: RLE) -> list[float]:
    """Return the IoU of `a[n]` and `b[n]` for each n. Blocks keep the work linear in the number of masks."""
    blocks = (slice(start, start + IOU_BLOCK_SIZE) for start in range(0, len(a), IOU_BLOCK_SIZE))
    return [iou for block in blocks for iou in mask_iou(a[block], b[block]).diagonal().tolist()]


def estimate_upper_bounds(dataset: Dataset, config: Config, names: Sequence[str]) -> dict[str, float]:
    """Return the mask AP, from 0 to 100, that perfect predictions would reach in the named representations.

    It is estimated without reading an image, from the neighborhoods of at most `WINDOW_COUNT` objects that
    are evenly spread over the dataset.
    """
    objects = np.flatnonzero(~dataset.crowd.numpy())
    ious: dict[str, list[float]] = {name: [] for name in names}
    fitted: set[int] = set()
    for anchor in objects[np.linspace(0, len(objects) - 1, WINDOW_COUNT).astype(int)].tolist():
        if anchor in fitted:
            continue
        indices, polygons, resize_info = _crop_neighborhood(dataset, anchor, config)
        fitted.update(indices.tolist())
        ground_truth = rasterize_rle(polygons, resize_info.original_size)
        masks = fit_representations(polygons, dataset.labels[indices], resize_info, config, names)
        for name in ious:
            ious[name] += compute_paired_ious(masks[name], ground_truth)
    # With detections ranked by their IoU, AP at a threshold is the fraction of objects that reach it.
    return {name: 100 * np.greater_equal.outer(ious[name], IOU_THRESHOLDS).mean() for name in ious}


def get_model_advice(dataset: Dataset, config: Config) -> list[str]:
    """Return a line if `config` has a contour model that fits the objects far worse than dense masks do."""
    if config.model not in ("contour", "polarmask"):
        return []
    contours = "sectors" if config.offsets else "rays"
    bounds = estimate_upper_bounds(dataset, config, [contours, DENSE_MASKS])
    if bounds[DENSE_MASKS] - bounds[contours] < MIN_CONTOUR_GAP:
        return []
    summary = f"on a sample, perfect ones reach a mask AP of {bounds[contours]:.0f}"
    if config.semantic and not config.class_agnostic_map:  # one map cannot separate adjacent classes
        fused_ap = estimate_upper_bounds(dataset, config, [FUSED_SECTORS])[FUSED_SECTORS]
        if bounds[DENSE_MASKS] - fused_ap < MIN_FUSED_GAP:
            return []
        summary += f", or {fused_ap:.0f} with a perfect semantic map"
    return [
        f"Contours fit these objects poorly: {summary}, and dense masks {bounds[DENSE_MASKS]:.0f}. "
        "CondInst (--model condinst) should do better"
    ]


def _crop_neighborhood(dataset: Dataset, anchor: int, config: Config) -> tuple[Tensor, Polygons, ResizeInfo]:
    """Return the indices of the objects nearest to `anchor`, and those objects on the smallest canvas."""
    image = int(np.searchsorted(dataset.starts, anchor, side="right")) - 1
    objects, size = dataset.get_object_range(image), dataset.get_image_size(image)
    factor = max(compute_input_size(size, config)) / max(size)
    polygons = dataset.polygons[objects]
    centers = polygons.centroids()
    distances = (centers - centers[anchor - objects.start]).abs().amax(1) * factor
    distances[dataset.crowd[objects]] = math.inf
    nearest = distances.argsort(stable=True)[:MAX_WINDOW_OBJECTS]
    nearest = nearest[distances[nearest] <= WINDOW_SIDE / 2]
    polygons = polygons[nearest]
    corner = polygons.points.amin(0).floor().clamp(min=0)
    extent = polygons.points.amax(0).ceil().minimum(corner.new_tensor(size[::-1])) - corner
    width, height = extent.clamp(min=1).long().tolist()
    resize_info = ResizeInfo((height, width), (math.ceil(height * factor), math.ceil(width * factor)))
    return objects.start + nearest, replace(polygons, points=polygons.points - corner), resize_info


def _make_ideal_map(
    resized: Polygons, labels: Tensor, class_count: int, resize_info: ResizeInfo, config: Config
) -> Tensor:
    """Return logits that are positive where a class covers more than two of a cell's four samples."""
    height, width = (2 * -(-side // config.map_stride) for side in resize_info.input_size)
    image_index, stride = torch.zeros_like(labels), config.map_stride / 2
    samples = semantic_targets(resized, labels, image_index, 1, class_count, (height, width), stride=stride)[
        0
    ]
    return torch.nn.functional.avg_pool2d(samples.float() - 0.5, 2)
