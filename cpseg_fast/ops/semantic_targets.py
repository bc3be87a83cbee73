from collections.abc import Sequence

import torch
from torch import Tensor

from cpseg_fast import reference
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast._dispatch.registration import POLYGONS_SCHEMA, define_op
from cpseg_fast.checks import (
    MAX_COORDINATE,
    check_instances,
    check_planes,
    validate_float,
    validate_int,
    validate_size,
)
from cpseg_fast.ops.common.buffers import allocate_backend_zeros, make_polygons
from cpseg_fast.ops.common.float64 import needs_float64
from cpseg_fast.structures import Polygons
from cpseg_fast.structures.polygons import as_polygons


@needs_float64
def semantic_targets(
    polygons: Polygons | Tensor,
    labels: Tensor,
    image_index: Tensor,
    batch_size: int,
    classes: int,
    size: tuple[int, int],
    *,
    stride: float = 4,
    crowd: Tensor | None = None,
) -> Tensor:
    """Rasterize instances into one map for each class and image, without per-instance masks.

    Args:
        polygons: `Polygons` with N instances in pixels, or a tensor `[N,K,2]` of contours.
        labels: Integer tensor `[N]` of classes in `[0, classes)`.
        image_index: Integer tensor `[N]` of indices in `[0, batch_size)`, in any order.
        batch_size: Number of images, B.
        classes: Number of classes, C.
        size: `(h, w)` of the maps, in cells.
        stride: Cell size in pixels.
        crowd: Optional bool or integer tensor `[N]` with COCO's `iscrowd` flags.

    Returns:
        Int8 tensor `[B,C,h,w]`: 1 for foreground, -1 for cells that only crowds cover, and 0 for background.

    Raises:
        TypeError: If an argument has an unsupported type or dtype.
        ValueError: If a shape, device or option is invalid, or if an index on the CPU is out of range.

    Example:
        >>> polygons = cpseg_fast.Polygons.from_coco([[[8, 8, 8, 40, 40, 40, 40, 8]]])
        >>> labels, image_index = torch.tensor([2]), torch.tensor([0])
        >>> cpseg_fast.semantic_targets(polygons, labels, image_index, 1, 3, (16, 16)).sum((2, 3))
        tensor([[ 0,  0, 64]])
    """
    polygons = as_polygons("polygons", polygons)
    check_instances(len(polygons), labels, image_index, crowd, polygons.points)
    batch_size = validate_int("batch_size", batch_size, 0, MAX_COORDINATE)
    classes = validate_int("classes", classes, 0, MAX_COORDINATE)
    size = validate_size("size", size)
    stride = validate_float("stride", stride, 1 / MAX_COORDINATE, MAX_COORDINATE)
    backend = select_backend(labels)
    if backend == "reference":
        check_planes(labels, image_index, batch_size, classes)
        return reference.semantic_targets(
            polygons, labels, image_index, batch_size, classes, size, stride=stride, crowd=crowd
        )
    points, part_starts, instance_starts, holes = polygons.get_tensors()
    points, shape = points.detach() / stride, [batch_size, classes, *size]
    return _semantic_targets(
        points, part_starts, instance_starts, holes, labels, image_index, crowd, shape, backend
    )


def _fake_semantic_targets(
    points: Tensor,
    part_starts: Tensor,
    instance_starts: Tensor,
    holes: Tensor,
    labels: Tensor,
    image_index: Tensor,
    crowd: Tensor | None,
    shape: Sequence[int],
    backend: str,
) -> Tensor:
    return points.new_empty(shape, dtype=torch.int8)


@define_op(
    f"semantic_targets({POLYGONS_SCHEMA}, Tensor labels, Tensor image_index, Tensor? crowd, SymInt[] shape, "
    "str backend) -> Tensor",
    fake=_fake_semantic_targets,
)
def _semantic_targets(
    points: Tensor,
    part_starts: Tensor,
    instance_starts: Tensor,
    holes: Tensor,
    labels: Tensor,
    image_index: Tensor,
    crowd: Tensor | None,
    shape: Sequence[int],
    backend: str,
) -> Tensor:
    batch_size, classes, _, _ = shape
    check_planes(labels, image_index, batch_size, classes)
    targets = allocate_backend_zeros(labels, shape, torch.int8, backend)
    if targets.numel() and labels.numel():
        polygons = make_polygons(points, part_starts, instance_starts, holes)
        labels, image_index = labels.long().contiguous(), image_index.long().contiguous()
        crowd = None if crowd is None else crowd.bool().contiguous()
        get_kernels(backend).semantic_targets(polygons, labels, image_index, crowd, targets)
    return targets
