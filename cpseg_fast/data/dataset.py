"""The annotations of a dataset in memory, with access to its image files."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpseg_fast import RLE, Polygons, _native
from cpseg_fast.checks import construct_unvalidated, validate_size
from cpseg_fast.config import Config
from cpseg_fast.data.images import ImageLike, compute_input_size, decode_image
from cpseg_fast.structures.rle import make_rle


class ScoringRecords(NamedTuple):
    """The M annotations that COCOeval counts, grouped by image: the objects and the masks without pixels."""

    image_index: np.ndarray  # [M]
    labels: np.ndarray  # [M]
    crowd: np.ndarray  # [M] bool
    has_pixels: np.ndarray  # [M] bool: the annotation is one of the dataset's objects
    areas: np.ndarray  # [M]: the file's `area`, or NaN if it is missing or invalid
    boxes: np.ndarray  # [M,4]: the file's `bbox`, likewise
    notes: list[str]  # the reader's warnings that concern only the metrics


@dataclass(frozen=True)
class Dataset:
    """I images and their N objects, grouped by image.

    Everything that a loader worker reads is a flat array, whose pages stay shared after a fork.
    """

    paths: np.ndarray  # [I] str
    sizes: np.ndarray  # [I,2]: the (height, width) that the annotations refer to
    upright: np.ndarray  # [I] bool: the annotations refer to the image after EXIF rotation
    channel_counts: np.ndarray  # [I]; 0 for a file that the reader did not open
    starts: np.ndarray  # [I+1]: offsets into the objects
    image_ids: list[int | str]
    polygons: Polygons
    labels: Tensor  # [N]
    crowd: Tensor  # [N] bool
    classes: list[str]
    category_ids: list[int | str]  # the id of each class in the annotation file
    notes: list[str]  # the reader's warnings about skipped or reinterpreted annotations
    scoring: ScoringRecords
    # The files besides `paths` that the dataset was read from, which no output may replace.
    annotation_paths: tuple[Path, ...] = ()
    # Returns the image at an index if the images are not files. `paths` then holds names for messages.
    load_image: Callable[[int], ImageLike] | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def get_image_size(self, index: int) -> tuple[int, int]:
        """Return the (height, width) of image `index`."""
        return int(self.sizes[index, 0]), int(self.sizes[index, 1])

    def get_object_range(self, index: int) -> slice:
        """Return the range of the objects of image `index`."""
        return slice(int(self.starts[index]), int(self.starts[index + 1]))

    def decode_image(self, index: int) -> Tensor:
        """Return image `index` as `[C,H,W]` in its own dtype.

        Raises ValueError, with the image's path, if it does not decode or differs from `sizes[index]`.
        """
        path, (height, width) = Path(self.paths[index]), self.get_image_size(index)
        source = self.load_image(index) if self.load_image else path
        values = decode_image(source, upright=bool(self.upright[index]))
        if values.shape[1:] == (width, height) != (height, width):  # annotated before EXIF rotation
            values = decode_image(source, upright=False)
        if values.shape[1:] != (height, width):
            raise ValueError(
                f"the image {path} has size {values.shape[2]}x{values.shape[1]}, "
                f"but its annotations say {width}x{height}"
            )
        return values

    def compute_input_sizes(self, config: Config) -> np.ndarray:
        """Return `[I,2]`: the `compute_input_size` of each image, evaluated once for each distinct size."""
        sizes, size_index = np.unique(self.sizes, axis=0, return_inverse=True)
        return np.array([compute_input_size(size, config) for size in sizes.tolist()])[size_index]

    def rasterize_masks(self, index: int) -> RLE:
        """Return the masks of the objects of image `index`."""
        # Scoring calls this for every image. Selecting and validating tensors costs more than the kernel.
        points, part_starts, instance_starts, holes = self._polygon_arrays
        instance_starts = instance_starts[self.starts[index] : self.starts[index + 1] + 1]
        parts = slice(instance_starts[0], instance_starts[-1])
        part_starts = part_starts[parts.start : parts.stop + 1]
        polygons = construct_unvalidated(
            Polygons,
            torch.from_numpy(points[part_starts[0] : part_starts[-1]]),
            part_starts - part_starts[0],
            instance_starts - parts.start,
            holes[parts],
        )
        size = validate_size("size", self.get_image_size(index))
        return make_rle(_native.cpu.rasterize_rle(polygons, size), size)

    @cached_property
    def _polygon_arrays(self) -> list[np.ndarray]:
        return [tensor.numpy() for tensor in self.polygons.get_tensors()]

    @cached_property
    def image_index(self) -> Tensor:
        """The image of each object, `[N]`."""
        return torch.repeat_interleave(torch.from_numpy(np.diff(self.starts)))

    def sample_image_indices(self, count: int, among: Tensor | None = None) -> list[int]:
        """Return at most `count` distinct image indices, evenly spaced over all images or over `among`."""
        indices = np.arange(len(self)) if among is None else np.flatnonzero(np.bincount(among.numpy()))
        return np.unique(indices[np.linspace(0, len(indices) - 1, count).round().astype(int)]).tolist()

    def format_summary(self) -> str:
        """Return the counts of images, objects and classes, followed by the reader's warnings."""
        crowd_count = int(self.crowd.sum())
        object_count = len(self.labels) - crowd_count
        counts = f"{len(self):,} images, {object_count:,} objects, {len(self.classes):,} classes"
        if crowd_count:
            counts += f", {crowd_count:,} crowd regions (ignored)"
        return "\n  ".join([counts, *self.notes])
