"""The locations of a feature pyramid and their training targets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

STRIDES = (8, 16, 32, 64, 128)
SIZE_BOUNDS = (64, 128, 256, 512)


class Level(NamedTuple):
    stride: int
    rows: int
    columns: int
    lower: float  # The regression range: bounds on a location's maximum distance to a side of the box.
    upper: float


@dataclass(frozen=True, eq=False)
class PolarTargets:
    """The result of `polar_targets`: a label for each of the L locations of each image, and M rows.

    The positives come first, in order of `index`, followed by padding rows. Padding has distances 1 and
    zeros in every other field, so it contributes nothing to a loss that is weighted by `centerness`.

    Attributes:
        labels: Int64 tensor `[B,L]`: a class, -1 for background, or -2 for ignored.
        valid: Bool tensor `[M]`. False for padding.
        index: Int64 tensor `[M]` of indices into the flattened `B * L` locations.
        instance: Int64 tensor `[M]` of indices into the polygons.
        origins: Float32 tensor `[M,2]` with each location's `(x, y)`.
        distances: Float32 tensor `[M,rays]`, in pixels.
        offsets: Float32 tensor `[M,rays]`, in degrees from each sector's bisector. None for `mode="ray"`.
        centerness: Float32 tensor `[M]`: `sqrt(min(distances) / max(distances))`.

    Example:
        >>> polygons = cpseg_fast.Polygons.from_coco([[[8, 8, 8, 40, 40, 40, 40, 8]]])
        >>> targets = cpseg_fast.polar_targets(polygons, torch.tensor([3]), torch.tensor([0]), 1, (64, 64))
        >>> targets.labels.flatten()[targets.index[targets.valid]]
        tensor([3, 3, 3, 3])
    """

    labels: Tensor
    valid: Tensor
    index: Tensor
    instance: Tensor
    origins: Tensor
    distances: Tensor
    offsets: Tensor | None
    centerness: Tensor


def make_levels(
    image_size: Sequence[int], strides: Sequence[int], size_bounds: Sequence[float]
) -> list[Level]:
    height, width = image_size
    bounds = (-math.inf, *size_bounds, math.inf)
    return [
        Level(
            stride, (height + stride - 1) // stride, (width + stride - 1) // stride, bounds[i], bounds[i + 1]
        )
        for i, stride in enumerate(strides)
    ]


def locations(
    image_size: Sequence[int], strides: Sequence[int] = STRIDES, device: torch.device | str | None = None
) -> Tensor:
    """Return the pixel coordinates of a feature pyramid's locations, level by level in row-major order.

    Args:
        image_size: Padded `(height, width)` of the images.
        strides: Stride of each level. A level of stride s has `ceil(height / s) x ceil(width / s)`
            locations, at `(j * s + s // 2, i * s + s // 2)`.
        device: Device of the result.

    Returns:
        Float32 tensor `[L,2]` of `(x, y)` points.

    Raises:
        RuntimeError: If a stride is 0.

    Example:
        >>> cpseg_fast.locations((8, 16), strides=(8, 16)).tolist()
        [[4.0, 4.0], [12.0, 4.0], [8.0, 8.0]]
    """
    grids = []
    for stride in strides:
        y, x = (torch.arange(0, side, stride, device=device) + stride // 2 for side in image_size)
        grids.append(torch.stack(torch.meshgrid(x, y, indexing="xy"), -1).flatten(0, 1))
    return torch.cat(grids).float()


def compute_row_count(instance_count: int, batch_size: int, levels: Sequence[Level], radius: float) -> int:
    """Return M, an upper bound on the number of positives that depends only on shapes and options.

    Inside a box whose longer side is w, the maximum distance to a side lies in [w / 2, w), so an instance's
    positives span only the regression ranges within one octave. On each level it has at most
    ceil(2 * radius) locations along each axis.
    """
    window_size = math.ceil(2 * radius)
    window_areas = [min(window_size, level.rows) * min(window_size, level.columns) for level in levels]
    max_positives = 0
    for first, finest in enumerate(levels):
        spanned = [i for i in range(first + 1, len(levels)) if levels[i].lower < 2 * finest.upper]
        max_positives = max(max_positives, window_areas[first] + sum(window_areas[i] for i in spanned))
    return min(
        instance_count * max_positives, batch_size * sum(level.rows * level.columns for level in levels)
    )
