"""Selects the augmentations that, by the evidence of the training objects, cannot change a label."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cpseg_fast.engine.training.appearance import Appearance

MAX_ZOOM, MAX_GAIN = 1.4, 1.7
MIN_CLASS_ACCURACY = 0.8  # of nearest-neighbor classification, in every class
MAX_DISTANCE_RATIO = 1.25  # between flipped and unflipped objects' distances to their nearest neighbors
DISTANCE_TOLERANCE = 0.15  # unit thumbnails are up to 2 apart

type Transform = Callable[[Tensor], Tensor]


def select_augmentation(appearance: Appearance, labels: np.ndarray, lengths: np.ndarray) -> dict[str, Any]:
    """Return `flips`, `zoom` and `gain` for objects with `labels` [N] and `lengths` [N].

    Orientation, size or brightness may be what separates two classes, or a class from unlabeled objects. Each
    is varied only as far as it varies in the data, and only if the classes are recognizable without it.
    """
    is_every_class_sampled = len(np.unique(labels)) == len(appearance.labels.unique())
    if not (is_every_class_sampled and _keeps_classes(appearance, lambda images: images)):
        return {"flips": "none", "zoom": 1.0, "gain": 1.0}

    def is_safe(transform: Transform) -> bool:
        return _is_symmetric(appearance.thumbnails, transform) and _keeps_classes(appearance, transform)

    flips = "none"
    if is_safe(lambda images: images.flip(3)):
        is_isotropic = is_safe(lambda images: images.flip(2)) and is_safe(lambda images: images.mT)
        flips = "all" if is_isotropic else "horizontal"
    brightness = appearance.thumbnails.abs().mean((1, 2, 3)).numpy()
    return {
        "flips": flips,
        "zoom": _compute_jitter(lengths, labels, MAX_ZOOM),
        "gain": _compute_jitter(brightness, appearance.labels.numpy(), MAX_GAIN),
    }


def _find_neighbors(queries: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return each query's distance to the nearest image with another index, and that index, at unit norm."""
    distances = torch.cdist(F.normalize(queries.flatten(1)), F.normalize(images.flatten(1)))
    return distances.fill_diagonal_(math.inf).min(1)


def _keeps_classes(appearance: Appearance, transform: Transform) -> bool:
    """Return whether the shapes or the pixels of transformed objects identify every class."""
    labels = appearance.labels
    for images in (appearance.masks, appearance.thumbnails):
        is_correct = (labels[_find_neighbors(transform(images), images)[1]] == labels).float()
        if all(is_correct[labels == label].mean() >= MIN_CLASS_ACCURACY for label in labels.unique()):
            return len(labels) > 1
    return False


def _is_symmetric(thumbnails: Tensor, transform: Transform) -> bool:
    """Return whether transformed objects resemble the other objects about as much as the originals do."""
    images = thumbnails - thumbnails.mean((2, 3), keepdim=True)
    original, transformed = (
        _find_neighbors(queries, images)[0].mean() for queries in (images, transform(images))
    )
    return bool(transformed <= MAX_DISTANCE_RATIO * original + DISTANCE_TOLERANCE)


def _compute_jitter(values: np.ndarray, labels: np.ndarray, limit: float) -> float:
    """Return the smallest geometric standard deviation of `values` within a class, at most `limit`."""
    logarithms = np.log(values.clip(min=1e-30))
    deviation = min(logarithms[labels == label].std() for label in np.unique(labels))
    return round(math.exp(min(math.log(limit), deviation)), 2)
