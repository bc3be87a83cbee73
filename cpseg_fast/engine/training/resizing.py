"""The choice of the scale at which a run sees its images."""

from typing import Any, NamedTuple

import numpy as np

from cpseg_fast import Polygons

MIN_CLASS_LENGTH = 10  # pixels that each class's median object keeps when images are downscaled
MIN_DETECTABLE_LENGTH = 6  # a class with shorter objects makes images be upscaled, by at most a factor of 2
MIN_THICKNESS = 4


class ObjectSizes(NamedTuple):
    """N objects, in pixels of their original images."""

    lengths: np.ndarray  # [N]: the longer side of the box
    labels: np.ndarray  # [N]
    image_sides: np.ndarray  # [N]: the longer side of the object's image
    thicknesses: np.ndarray  # of a sample of the objects

    def fill_images(self) -> bool:
        """Return whether many objects span much of their image, as the subjects of photographs do."""
        relative_length = np.quantile(self.lengths / self.image_sides, 0.9)
        return bool(np.median(self.image_sides) >= 400 and relative_length > 0.4)

    def compute_min_factor(self) -> float:
        """Return the smallest resizing factor that keeps the objects of every class detectable."""
        shortest = compute_shortest_class_length(self.lengths, self.labels)
        return float(min(MIN_CLASS_LENGTH / shortest, np.clip(MIN_DETECTABLE_LENGTH / shortest, 1, 2)))


def compute_shortest_class_length(lengths: np.ndarray, labels: np.ndarray) -> float:
    """Return the minimum over the classes of the median of `lengths`."""
    return float(min(np.median(lengths[labels == label]) for label in np.unique(labels)))


def select_resizing(sizes: ObjectSizes, is_small: bool) -> dict[str, Any]:
    """Upscale until the median object spans five cells, or downscale as thin and small objects allow."""
    lengths, thicknesses = sizes.lengths, sizes.thicknesses
    median, side = np.median(lengths), np.median(sizes.image_sides)
    factor = 1.0
    if median < 16:
        factor = min(4.0, 20 / median)
    elif median > (48 if is_small else 128):
        thin_factor = MIN_THICKNESS / np.quantile(thicknesses, 0.1)
        factor = min(1.0, max((32 if is_small else 128) / median, thin_factor))

    # In photographs, object size is proportional to image size. In microscopy, the pixel size is fixed.
    if sizes.fill_images():  # a crop is then a whole image, whose size must be limited
        limit = max((320 if is_small else 1280) / side, MIN_THICKNESS / np.median(thicknesses))
        factor = max(min(factor, limit), (256 if is_small else 384) / side)
    factor = max(factor, sizes.compute_min_factor())
    if sizes.fill_images() or np.log(lengths / sizes.image_sides).std() < 0.8 * np.log(lengths).std() - 0.01:
        return {"scale": 0.0, "short_side": 0, "long_side": round(side * factor)}
    return {"scale": float(f"{factor:.3g}"), "short_side": 0, "long_side": 0}


def compute_thicknesses(polygons: Polygons) -> np.ndarray:
    """Return [N]: twice the area over the perimeter, which is a line's width and a disc's radius."""
    edges = (polygons.points[polygons.compute_next_point_indices()] - polygons.points).norm(dim=1)
    perimeters = np.add.reduceat(edges.numpy(), polygons.get_point_starts()[:-1].numpy())
    return np.maximum(2 * polygons.areas().numpy() / perimeters, 0.5)
