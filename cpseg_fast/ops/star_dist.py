import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cpseg_fast import reference
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast._dispatch.registration import define_op
from cpseg_fast.checks import INTEGER_DTYPES, check_tensor, validate_int, validate_size
from cpseg_fast.ops.common.buffers import allocate_canvas

LABEL_DTYPES = (*INTEGER_DTYPES, torch.uint16, torch.uint32, torch.uint64, torch.bool)
MAX_RAYS = 1024


def star_dist(labels: Tensor, rays: int = 32, *, grid: tuple[int, int] = (1, 1)) -> Tensor:
    """Compute StarDist's targets: the distance from each object pixel to the object's boundary along rays.

    Args:
        labels: Integer or bool label images `[...,H,W]`. 0 is background, and any other value is an object.
        rays: Number of rays, from 3 to 1024. Ray k is `k * 360 / rays` degrees from the x axis toward y.
        grid: Subsampling steps. Rays start only from the pixels `[::grid[0], ::grid[1]]`.

    Returns:
        Float32 tensor `[...,ceil(H/grid[0]),ceil(W/grid[1]),rays]` of distances in pixels of `labels`.
        Background pixels have distance 0.

    Raises:
        TypeError: If an argument has an unsupported type or dtype.
        ValueError: If `labels` has fewer than two dimensions, or if `rays` or `grid` is out of range.

    Example:
        >>> labels = torch.zeros(8, 8, dtype=torch.int32)
        >>> labels[1:6, 2:7] = 1
        >>> cpseg_fast.star_dist(labels, rays=4)[2, 3]
        tensor([3.5000, 3.5000, 1.5000, 1.5000])
    """
    batch_shape = getattr(labels, "shape", ())[:-2]
    check_tensor("labels", labels, (*batch_shape, "H", "W"), LABEL_DTYPES)
    size = validate_size("labels' height and width", labels.shape[-2:])
    rays, grid = validate_int("rays", rays, 3, MAX_RAYS), validate_size("grid", grid, 1)
    backend = select_backend(labels)
    if backend == "reference":
        return reference.star_dist(labels, rays, grid=grid)
    distances = _star_dist(labels.reshape(math.prod(batch_shape), *size), rays, grid, backend)
    return distances.view(*batch_shape, *distances.shape[1:])


def get_distances_shape(shape: Sequence[int], rays: int, grid: Sequence[int]) -> tuple[int, int, int, int]:
    """Return the output shape for labels of shape [B,H,W]."""
    return shape[0], (shape[1] + grid[0] - 1) // grid[0], (shape[2] + grid[1] - 1) // grid[1], rays


def _fake_star_dist(labels: Tensor, rays: int, grid: Sequence[int], *_: object) -> Tensor:
    return labels.new_empty(get_distances_shape(labels.shape, rays, grid), dtype=torch.float32)


@define_op("star_dist(Tensor labels, int rays, int[2] grid, str backend) -> Tensor", fake=_fake_star_dist)
def _star_dist(labels: Tensor, rays: int, grid: tuple[int, int], backend: str) -> Tensor:
    distances = allocate_canvas(labels, get_distances_shape(labels.shape, rays, grid), torch.float32, backend)
    get_kernels(backend).star_dist(labels.contiguous(), labels.itemsize, grid, distances)
    return distances
