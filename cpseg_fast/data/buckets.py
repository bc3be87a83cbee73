"""Rounds the shapes of batches up to a few buckets, each of which needs one CUDA graph."""

import math
from collections.abc import Sequence

import numpy as np

from cpseg_fast import Polygons
from cpseg_fast.config import Config
from cpseg_fast.data.augmentation import Sample, align_side, compute_canvas_size
from cpseg_fast.data.dataset import Dataset
from cpseg_fast.data.packing import BatchShape

MIN_OBJECT_CAPACITY = 32
MIN_PART_VERTICES = 3
CAPACITY_MARGIN = 1.5  # on the dataset's mean parts and vertices per object


class ShapeBuckets:
    """The object capacity is a power of two, and the part and vertex capacities are fixed multiples of it.

    Each side of the canvas has at most three values, which follow the dataset's image sizes.
    """

    def __init__(self, dataset: Dataset, config: Config) -> None:
        self.channel_count = config.channel_count
        polygons, object_count = dataset.polygons, max(1, len(dataset.polygons))
        self.parts_per_object = max(1, math.ceil(CAPACITY_MARGIN * len(polygons.holes) / object_count))
        self.extra_vertices_per_object = max(
            1, math.ceil(CAPACITY_MARGIN * _count_extra_vertices(polygons) / object_count)
        )

        short_sides, long_sides = np.sort(dataset.compute_input_sizes(config)).T
        sides = config.zoom * np.array(
            [np.quantile(short_sides, 0.9), np.median(long_sides), long_sides.max()]
        )
        self.sides = sorted({align_side(side) for side in sides.round().clip(1, config.crop or None)})

    def select_shape(self, samples: Sequence[Sample], polygons: Polygons) -> BatchShape:
        """Return the smallest bucket that has room for `samples`, `polygons` and one padding object."""
        height, width = (
            next((bucket for bucket in self.sides if bucket >= side), side)
            for side in compute_canvas_size(samples)
        )
        required_capacity = max(
            MIN_OBJECT_CAPACITY,
            len(polygons) + 1,
            math.ceil((len(polygons.holes) + 1) / self.parts_per_object),
            math.ceil(_count_extra_vertices(polygons) / self.extra_vertices_per_object),
        )
        capacity = 1 << (required_capacity - 1).bit_length()
        part_count = capacity * self.parts_per_object
        return BatchShape(
            image_count=len(samples),
            height=height,
            width=width,
            pixel_dtype=max((sample.pixels.dtype for sample in samples), key=lambda dtype: dtype.itemsize),
            object_count=capacity,
            part_count=part_count,
            vertex_count=MIN_PART_VERTICES * part_count + capacity * self.extra_vertices_per_object,
            channel_count=self.channel_count,
        )


def _count_extra_vertices(polygons: Polygons) -> int:
    """Count the vertices beyond `MIN_PART_VERTICES` per part, which padding parts need as well."""
    return len(polygons.points) - MIN_PART_VERTICES * len(polygons.holes)
