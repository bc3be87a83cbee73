import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cpseg_fast import reference
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast._dispatch.registration import POLYGONS_SCHEMA, define_op
from cpseg_fast.checks import (
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    MAX_COORDINATE,
    NUMERIC_DTYPES,
    check_instances,
    check_no_grad,
    check_option,
    check_range,
    check_tensor,
    validate_float,
    validate_int,
    validate_size,
)
from cpseg_fast.ops.common.buffers import make_polygons
from cpseg_fast.ops.common.float64 import needs_float64
from cpseg_fast.structures import PolarTargets, Polygons
from cpseg_fast.structures.polygons import as_polygons
from cpseg_fast.structures.pyramid import SIZE_BOUNDS, STRIDES, Level, compute_row_count, make_levels

MAX_LEVELS = 8


@needs_float64
def polar_targets(
    polygons: Polygons,
    labels: Tensor,
    image_index: Tensor,
    batch_size: int,
    image_size: tuple[int, int],
    *,
    strides: Sequence[int] = STRIDES,
    size_bounds: Sequence[float] = SIZE_BOUNDS,
    radius: float = 1.5,
    rays: int = 36,
    mode: str = "sector",
    crowd: Tensor | None = None,
    ensure_positive: bool = False,
) -> PolarTargets:
    """Assign the locations of a feature pyramid to instances, and compute each positive's polar targets.

    Args:
        polygons: `Polygons` with the N instances of the whole batch, or a tensor `[N,K,2]` of contours.
        labels: Integer tensor `[N]` of classes, from 0.
        image_index: Integer tensor `[N]` of indices in `[0, batch_size)`, in any order.
        batch_size: Number of images, B.
        image_size: Padded `(height, width)` of the images.
        strides: Strides of one to eight pyramid levels, in increasing order.
        size_bounds: Increasing regression range boundaries between adjacent levels, in pixels; one fewer
            than `strides`.
        radius: Center sampling radius, in strides.
        rays: Number of rays, from 4 to 360.
        mode: `"sector"` or `"ray"`, as in `polar_encode`.
        crowd: Optional bool or integer tensor `[N]` with COCO's `iscrowd` flags. Crowd instances produce no
            positive locations.
        ensure_positive: Whether an instance without a positive location receives the nearest free location
            of the finest level.

    Returns:
        `PolarTargets` with labels `[B,L]` and M rows. M depends only on shapes and options.

    Raises:
        TypeError: If an argument has an unsupported type or dtype.
        ValueError: If a shape, device or option is invalid, if an index on the CPU is out of range, or if
            the points of `polygons` require a gradient.

    Example:
        >>> polygons = cpseg_fast.Polygons.from_coco([[[8, 8, 8, 40, 40, 40, 40, 8]]])
        >>> labels, image_index = torch.tensor([3]), torch.tensor([0])
        >>> targets = cpseg_fast.polar_targets(polygons, labels, image_index, 1, (64, 64))
        >>> targets.origins[targets.valid].tolist()
        [[20.0, 20.0], [28.0, 20.0], [20.0, 28.0], [28.0, 28.0]]
    """
    polygons = as_polygons("polygons", polygons)
    points = polygons.points
    check_no_grad("polygons", points)
    check_instances(len(polygons), labels, image_index, crowd, points)
    crowd = None if crowd is None else crowd.bool()
    batch_size = validate_int("batch_size", batch_size, 0, MAX_COORDINATE)
    image_size = validate_size("image_size", image_size, low=1)
    strides, size_bounds = _validate_levels(strides, size_bounds)
    radius = min(validate_float("radius", radius, low=1 / MAX_COORDINATE), 2.0 * MAX_COORDINATE)
    rays = _validate_rays(rays, mode)

    backend = select_backend(points, core=True)
    if backend == "reference":
        _check_indices(labels, image_index, batch_size)
        return reference.polar_targets(
            polygons,
            labels,
            image_index,
            batch_size,
            image_size,
            strides=strides,
            size_bounds=size_bounds,
            radius=radius,
            rays=rays,
            mode=mode,
            crowd=crowd,
            ensure_positive=ensure_positive,
        )
    outputs = _polar_targets(
        *polygons.get_tensors(),
        labels.long(),
        image_index.long(),
        crowd,
        batch_size,
        *image_size,
        strides,
        size_bounds,
        radius,
        rays,
        mode,
        bool(ensure_positive),
        backend,
    )
    return _make_targets(outputs, mode)


@needs_float64
def polar_encode(
    polygons: Polygons, origins: Tensor, instance: Tensor, *, rays: int = 36, mode: str = "sector"
) -> tuple[Tensor, Tensor | None]:
    """Compute the polar representation of instance outlines around the given origins.

    Args:
        polygons: `Polygons` with N instances, or a tensor `[N,K,2]` of contours.
        origins: Tensor `[M,2]` of `(x, y)` points.
        instance: Integer tensor `[M]` with the index of the instance that each origin encodes.
        rays: Number of rays, from 4 to 360. Ray k has the angle `k * 360 / rays` degrees.
        mode: `"ray"` finds each ray's farthest intersection with the outline. `"sector"` finds the
            outline's farthest point in the closed sector between rays k and k + 1.

    Returns:
        A tuple of float32 distances `[M,rays]` and float32 angular offsets `[M,rays]`, in degrees from each
        sector's bisector. The offsets are None for `mode="ray"`.

    Raises:
        TypeError: If an argument has an unsupported type or dtype.
        ValueError: If a shape, device or option is invalid, if `instance` on the CPU is out of range, or if
            `origins` or the points of `polygons` require a gradient.

    Example:
        >>> polygons = cpseg_fast.Polygons.from_coco([[[0, 0, 0, 8, 8, 8, 8, 0]]])
        >>> cpseg_fast.polar_encode(polygons, torch.tensor([[2, 3]]), torch.tensor([0]), rays=4, mode="ray")
        (tensor([[5., 6., 3., 2.]]), None)
    """
    polygons = as_polygons("polygons", polygons)
    check_no_grad("polygons", polygons.points)
    check_tensor("origins", origins, ("M", 2), NUMERIC_DTYPES, polygons.points)
    check_no_grad("origins", origins)
    check_tensor("instance", instance, origins.shape[:1], INTEGER_DTYPES, origins)
    rays = _validate_rays(rays, mode)
    backend = select_backend(origins, core=True)
    if backend == "reference":
        check_range("instance", instance, len(polygons))
        return reference.polar_encode(polygons, origins, instance, rays=rays, mode=mode)
    distances, offsets = _polar_encode(
        *polygons.get_tensors(), origins.double(), instance.long(), rays, mode, backend
    )
    return distances, offsets if mode == "sector" else None


def polar_decode(origins: Tensor, distances: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Convert polar representations to contours, differentiably in every argument.

    Args:
        origins: Tensor `[M,2]` of `(x, y)` points.
        distances: Floating-point tensor `[M,rays]`.
        offsets: Optional floating-point tensor `[M,rays]` of angular offsets in degrees. Vertex k has the
            angle `(k + 0.5) * 360 / rays + offset`, or `k * 360 / rays` without offsets.

    Returns:
        Contours `[M,rays,2]`: float64 if `origins` or `distances` is float64, otherwise float32.

    Raises:
        TypeError: If an argument has an unsupported type or dtype.
        ValueError: If a shape or device is invalid.

    Example:
        >>> cpseg_fast.polar_decode(torch.tensor([[5.0, 5]]), torch.full((1, 4), 2.0)).round().tolist()
        [[[5.0, 7.0], [7.0, 5.0], [5.0, 3.0], [3.0, 5.0]]]
    """
    check_tensor("distances", distances, ("M", "rays"), FLOAT_DTYPES)
    validate_int("distances' ray count", distances.shape[1], 1, MAX_COORDINATE)
    check_tensor("origins", origins, (distances.shape[0], 2), NUMERIC_DTYPES, distances)
    if offsets is not None:
        check_tensor("offsets", offsets, distances.shape, FLOAT_DTYPES, distances)
    return reference.polar_decode(origins, distances, offsets)


def _validate_rays(rays: int, mode: str) -> int:
    check_option("mode", mode, ("sector", "ray"))
    return validate_int("rays", rays, 4, 360)


def _validate_levels(strides: Any, size_bounds: Any) -> tuple[Sequence[int], Sequence[float]]:
    if strides is STRIDES and size_bounds is SIZE_BOUNDS:
        return strides, size_bounds
    for name, values in (("strides", strides), ("size_bounds", size_bounds)):
        if not hasattr(values, "__len__"):
            raise TypeError(f"{name} must be a sequence, not {values!r}")
    strides = [validate_int("strides", stride, 1, MAX_COORDINATE) for stride in strides]
    size_bounds = [validate_float("size_bounds", bound, 0, math.inf) for bound in size_bounds]
    if not 1 <= len(strides) <= MAX_LEVELS or strides != sorted(strides):
        raise ValueError(f"strides must be 1 to {MAX_LEVELS} increasing integers, not {strides}")
    if len(size_bounds) != len(strides) - 1 or size_bounds != sorted(size_bounds):
        raise ValueError(
            f"size_bounds must be {len(strides) - 1} increasing numbers, one for each pair of adjacent "
            f"strides, not {size_bounds}"
        )
    return strides, size_bounds


def _check_indices(labels: Tensor, image_index: Tensor, batch_size: int) -> None:
    check_range("labels", labels, None)
    check_range("image_index", image_index, batch_size)


def _allocate_rays(like: Tensor, row_count: int, rays: int, mode: str) -> tuple[Tensor, Tensor]:
    """Allocate distances and offsets. A registered op cannot return None, so ray mode's offsets are [M,0]."""
    distances = like.new_empty((row_count, rays), dtype=torch.float32)
    return distances, distances.new_empty((row_count, rays if mode == "sector" else 0))


def _fake_polar_encode(
    points: Tensor,
    part_starts: Tensor,
    instance_starts: Tensor,
    holes: Tensor,
    origins: Tensor,
    instance: Tensor,
    rays: int,
    mode: str,
    backend: str,
) -> tuple[Tensor, Tensor]:
    return _allocate_rays(origins, origins.shape[0], rays, mode)


@define_op(
    f"polar_encode({POLYGONS_SCHEMA}, Tensor origins, Tensor instance, int rays, str mode, str backend) "
    "-> (Tensor, Tensor)",
    fake=_fake_polar_encode,
)
def _polar_encode(
    points: Tensor,
    part_starts: Tensor,
    instance_starts: Tensor,
    holes: Tensor,
    origins: Tensor,
    instance: Tensor,
    rays: int,
    mode: str,
    backend: str,
) -> tuple[Tensor, Tensor]:
    polygons = make_polygons(points, part_starts, instance_starts, holes)
    check_range("instance", instance, len(polygons))
    distances, offsets = _allocate_rays(origins, origins.shape[0], rays, mode)
    if distances.numel():
        origins, instance = origins.contiguous(), instance.contiguous()
        get_kernels(backend).polar_encode(
            polygons, origins, instance, distances, offsets if mode == "sector" else None
        )
    return distances, offsets


def _allocate_targets(
    labels: Tensor, batch_size: int, levels: Sequence[Level], radius: float, rays: int, mode: str
) -> tuple[Tensor, ...]:
    """Allocate the fields of PolarTargets, in declaration order."""
    row_count = compute_row_count(labels.shape[0], batch_size, levels, radius)
    distances, offsets = _allocate_rays(labels, row_count, rays, mode)
    return (
        labels.new_empty((batch_size, sum(level.rows * level.columns for level in levels))),
        labels.new_empty(row_count, dtype=torch.bool),
        labels.new_empty(row_count),
        labels.new_empty(row_count),
        distances.new_empty((row_count, 2)),
        distances,
        offsets,
        distances.new_empty(row_count),
    )


def _make_targets(outputs: Sequence[Tensor], mode: str) -> PolarTargets:
    labels, valid, index, instance, origins, distances, offsets, centerness = outputs
    return PolarTargets(
        labels, valid, index, instance, origins, distances, offsets if mode == "sector" else None, centerness
    )


def _fake_polar_targets(
    points: Tensor,
    part_starts: Tensor,
    instance_starts: Tensor,
    holes: Tensor,
    labels: Tensor,
    image_index: Tensor,
    crowd: Tensor | None,
    batch_size: int,
    height: int,
    width: int,
    strides: Sequence[int],
    size_bounds: Sequence[float],
    radius: float,
    rays: int,
    mode: str,
    ensure_positive: bool,
    backend: str,
) -> tuple[Tensor, ...]:
    levels = make_levels((height, width), strides, size_bounds)
    return _allocate_targets(labels, batch_size, levels, radius, rays, mode)


@define_op(
    f"polar_targets({POLYGONS_SCHEMA}, Tensor labels, Tensor image_index, Tensor? crowd, SymInt batch_size, "
    "SymInt height, SymInt width, int[] strides, float[] size_bounds, float radius, int rays, str mode, "
    f"bool ensure_positive, str backend) -> ({', '.join(['Tensor'] * 8)})",
    fake=_fake_polar_targets,
)
def _polar_targets(
    points: Tensor,
    part_starts: Tensor,
    instance_starts: Tensor,
    holes: Tensor,
    labels: Tensor,
    image_index: Tensor,
    crowd: Tensor | None,
    batch_size: int,
    height: int,
    width: int,
    strides: Sequence[int],
    size_bounds: Sequence[float],
    radius: float,
    rays: int,
    mode: str,
    ensure_positive: bool,
    backend: str,
) -> tuple[Tensor, ...]:
    _check_indices(labels, image_index, batch_size)
    levels = make_levels((height, width), strides, size_bounds)
    outputs = _allocate_targets(labels, batch_size, levels, radius, rays, mode)
    targets = _make_targets(outputs, mode)
    if not targets.valid.numel():
        targets.labels.fill_(-1)
        return outputs
    polygons = make_polygons(points, part_starts, instance_starts, holes)
    labels, image_index = labels.contiguous(), image_index.contiguous()
    crowd = None if crowd is None else crowd.contiguous()
    get_kernels(backend).polar_targets(
        polygons, labels, image_index, crowd, levels, radius, ensure_positive, targets
    )
    return outputs
