"""Random crops, zooms, flips and gains. Polygons are transformed with the pixels; no mask is resampled."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpseg_fast import Polygons
from cpseg_fast.config import Config
from cpseg_fast.data.cropping import crop_polygons, resize_and_flip
from cpseg_fast.data.dataset import Dataset
from cpseg_fast.data.images import compute_input_size

OBJECT_CROP_PROBABILITY = 0.5  # of anchoring a crop on an object, so that sparse images yield positives
MIN_VISIBLE_FRACTION = 0.2  # an object with less of its area inside the crop becomes an ignored region
CANVAS_ALIGNMENT = 32  # convolution libraries build a plan for each distinct input size
FLIP_COUNTS = {"none": 0, "horizontal": 1, "all": 3}  # out of (horizontal, vertical, transpose)


class Sample(NamedTuple):
    """One augmented image."""

    pixels: Tensor  # [C,h,w] in the source's dtype, before gain and normalization
    gain: float
    object_indices: np.ndarray  # [n] into the dataset: the objects whose boxes intersect the crop
    matrices: np.ndarray  # [n,2,3]: from (x, y, 1) in each object's source image to (x, y) in `pixels`


class Annotations(NamedTuple):
    """The N objects of a list of samples, as in `Batch`."""

    polygons: Polygons
    labels: Tensor
    image_index: Tensor
    crowd: Tensor


class Augmenter:
    """Applies the augmentation settings of `config` to images of `dataset`."""

    def __init__(self, dataset: Dataset, config: Config) -> None:
        self.dataset, self.config = dataset, config
        self.boxes = dataset.polygons.boxes().T.contiguous().view(2, 2, -1).numpy()  # [corner,axis,N]
        self.class_weights = dataset.labels.bincount().clamp(min=1).double().numpy() ** -config.class_balance

    def augment_image(self, image_index: int, pixels: Tensor, rng: np.random.Generator) -> Sample:
        """Draw one sample from `pixels [C,H,W]`, which is image `image_index` at any resolution."""
        config, object_range = self.config, self.dataset.get_object_range(image_index)
        source_height, source_width = source_size = self.dataset.get_image_size(image_index)
        _, height, width = pixels.shape
        factor_x, factor_y = width / source_width, height / source_height
        (x0, y0), (x1, y1) = self.boxes[..., object_range] * [[factor_x], [factor_y]]

        # The window has integer bounds. Half of the samples keep the scale of inference.
        zoom = config.zoom ** rng.uniform(-1, 1) if rng.random() < 0.5 else 1.0
        if config.zoom_mode == "down":
            zoom = rng.uniform(1 / config.zoom, 1)
        zoom *= max(compute_input_size(source_size, config)) / max(height, width)
        max_side = max(1, math.floor(config.crop / zoom)) if config.crop else max(height, width)
        columns, rows = min(width, max_side), min(height, max_side)
        anchor_x, anchor_y = rng.random() * width, rng.random() * height
        if len(x0) and rng.random() < OBJECT_CROP_PROBABILITY:
            index = self._draw_object(object_range, rng)
            anchor_x, anchor_y = (x0[index] + x1[index]) / 2, (y0[index] + y1[index]) / 2
        left = int(min(max(anchor_x - rng.uniform(0.1, 0.9) * columns, 0), width - columns))
        top = int(min(max(anchor_y - rng.uniform(0.1, 0.9) * rows, 0), height - rows))
        intersects = (x1 > left) & (y1 > top) & (x0 < left + columns) & (y0 < top + rows)

        height, width = (int(max(1, side * zoom + 0.5)) for side in (rows, columns))
        flip_x, flip_y, transpose = (rng.random() < 0.5 and i < FLIP_COUNTS[config.flips] for i in range(3))
        pixels = resize_and_flip(
            pixels[:, top : top + rows, left : left + columns], (height, width), flip_x, flip_y
        )
        scale_x, scale_y = (-width if flip_x else width) / columns, (-height if flip_y else height) / rows
        matrix = np.array(
            [
                [factor_x * scale_x, 0, flip_x * width - left * scale_x],
                [0, factor_y * scale_y, flip_y * height - top * scale_y],
            ]
        )
        if transpose:
            pixels, matrix = pixels.transpose(1, 2), matrix[::-1]

        gain = config.gain ** rng.uniform(-1, 1)
        object_indices = object_range.start + intersects.nonzero()[0]
        return Sample(pixels, gain, object_indices, matrix[None].repeat(len(object_indices), 0))

    def _draw_object(self, object_range: slice, rng: np.random.Generator) -> int:
        """Return an index into `object_range`."""
        if not self.config.class_balance or len(self.class_weights) == 1:
            return int(rng.integers(object_range.stop - object_range.start))
        cumulative = self.class_weights[self.dataset.labels.numpy()[object_range]].cumsum()
        return int(cumulative.searchsorted(rng.random() * cumulative[-1]))

    def transform_annotations(self, samples: Sequence[Sample]) -> Annotations:
        """Map each sample's objects to its pixels, clip them, and drop those that end up outside."""
        object_indices = np.concatenate([sample.object_indices for sample in samples])
        image_index = np.arange(len(samples)).repeat([len(sample.object_indices) for sample in samples])
        matrices = np.concatenate([sample.matrices for sample in samples])
        bounds = np.array([(0, 0, sample.pixels.shape[2], sample.pixels.shape[1]) for sample in samples])
        polygons, rows, full_areas = crop_polygons(
            self.dataset.polygons, object_indices, matrices, bounds[image_index]
        )

        # The cap keeps an object that is much larger than the crop from being ignored.
        full_areas = np.minimum(full_areas, math.prod(compute_canvas_size(samples)) / 4)
        is_mostly_outside = polygons.areas().numpy() < MIN_VISIBLE_FRACTION * full_areas
        return Annotations(
            polygons=polygons,
            labels=torch.from_numpy(self.dataset.labels.numpy()[object_indices[rows]]),
            image_index=torch.from_numpy(image_index[rows]),
            crowd=torch.from_numpy(self.dataset.crowd.numpy()[object_indices[rows]] | is_mostly_outside),
        )


def align_side(side: float) -> int:
    """Round `side` up to a multiple of `CANVAS_ALIGNMENT`."""
    return CANVAS_ALIGNMENT * math.ceil(side / CANVAS_ALIGNMENT)


def compute_canvas_size(samples: Sequence[Sample]) -> tuple[int, int]:
    """Return the smallest aligned (height, width) that contains every sample."""
    heights, widths = zip(*(sample.pixels.shape[1:] for sample in samples), strict=True)
    return align_side(max(heights)), align_side(max(widths))
