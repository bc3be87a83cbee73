from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from cpseg_fast import reference
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast._dispatch.registration import define_op
from cpseg_fast.checks import (
    MAX_COORDINATE,
    NUMERIC_DTYPES,
    check_instances,
    check_option,
    check_planes,
    check_tensor,
    validate_float,
    validate_int,
    validate_size,
)
from cpseg_fast.ops.common.buffers import allocate_backend_zeros
from cpseg_fast.structures import ExtremeTargets


def extreme_targets(
    points: Tensor,
    labels: Tensor,
    image_index: Tensor,
    batch_size: int,
    classes: int,
    size: tuple[int, int],
    *,
    stride: float = 4,
    min_overlap: float = 0.7,
    min_radius: int = 0,
    radius_rule: Literal["exact", "cornernet"] = "exact",
    crowd: Tensor | None = None,
) -> ExtremeTargets:
    """Render ExtremeNet's target heatmaps, with a Gaussian at each instance's extreme points and center.

    Args:
        points: Tensor `[N,4,2]` of extreme points in pixels, as `extreme_points` returns them.
        labels: Integer tensor `[N]` of classes in `[0, classes)`.
        image_index: Integer tensor `[N]` of indices in `[0, batch_size)`.
        batch_size: Number of images, B.
        classes: Number of classes, C.
        size: `(H, W)` of the heatmaps, in cells.
        stride: Cell size in pixels.
        min_overlap: IoU that a box retains when its sides move by the Gaussian's radius.
        min_radius: Lower bound on the radius, in cells.
        radius_rule: `"exact"` solves for `min_overlap`. `"cornernet"` is the formula of the released
            CornerNet and ExtremeNet samplers, whose radius is about three times as large.
        crowd: Optional bool or integer tensor `[N]` with COCO's `iscrowd` flags. A crowd produces no
            Gaussian, and its box is marked as ignored.

    Returns:
        `ExtremeTargets` with heatmaps `[B,5,C,H,W]` and one row for each instance.

    Raises:
        TypeError: If an argument has an unsupported type or dtype.
        ValueError: If a shape, device or option is invalid, or if an index on the CPU is out of range.

    Example:
        >>> points, index = torch.tensor([[[14, 6], [6, 14], [14, 22], [22, 14]]]), torch.tensor([0])
        >>> targets = cpseg_fast.extreme_targets(points, index, index, batch_size=1, classes=1, size=(8, 8))
        >>> targets.heatmaps.shape, targets.cells.tolist()
        (torch.Size([1, 5, 1, 8, 8]), [[[3, 1], [1, 3], [3, 5], [5, 3]]])
    """
    check_tensor("points", points, ("N", 4, 2), NUMERIC_DTYPES)
    check_instances(points.shape[0], labels, image_index, crowd, points)
    batch_size = validate_int("batch_size", batch_size, 0, MAX_COORDINATE)
    classes = validate_int("classes", classes, 1, MAX_COORDINATE)
    size = validate_size("size", size, low=1)
    stride = validate_float("stride", stride, 1 / MAX_COORDINATE, MAX_COORDINATE)
    min_overlap = validate_float("min_overlap", min_overlap, 0, 1)
    min_radius = validate_int("min_radius", min_radius, 0, MAX_COORDINATE)
    check_option("radius_rule", radius_rule, ("exact", "cornernet"))
    backend = select_backend(points)
    if backend == "reference":
        check_planes(labels, image_index, batch_size, classes)
        return reference.extreme_targets(
            points,
            labels,
            image_index,
            batch_size,
            classes,
            size,
            stride=stride,
            min_overlap=min_overlap,
            min_radius=min_radius,
            radius_rule=radius_rule,
            crowd=crowd,
        )
    points, labels, image_index = points.detach().float(), labels.long(), image_index.long()
    crowd = None if crowd is None else crowd.bool()
    shape, cornernet_radius = [batch_size, 5, classes, *size], radius_rule == "cornernet"
    return ExtremeTargets(
        *_extreme_targets(
            points,
            labels,
            image_index,
            crowd,
            shape,
            stride,
            min_overlap,
            min_radius,
            cornernet_radius,
            backend,
        )
    )


def _allocate_instance_outputs(points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Allocate the `cells`, `offsets` and `valid` fields of ExtremeTargets."""
    instance_count = points.shape[0]
    return (
        points.new_empty((instance_count, 4, 2), dtype=torch.int64),
        points.new_empty((instance_count, 4, 2)),
        points.new_empty(instance_count, dtype=torch.bool),
    )


def _fake_extreme_targets(
    points: Tensor,
    labels: Tensor,
    image_index: Tensor,
    crowd: Tensor | None,
    shape: Sequence[int],
    *_: object,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return points.new_empty(shape), *_allocate_instance_outputs(points)


@define_op(
    "extreme_targets(Tensor points, Tensor labels, Tensor image_index, Tensor? crowd, SymInt[] shape, "
    "float stride, float min_overlap, int min_radius, bool cornernet_radius, str backend) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    fake=_fake_extreme_targets,
)
def _extreme_targets(
    points: Tensor,
    labels: Tensor,
    image_index: Tensor,
    crowd: Tensor | None,
    shape: Sequence[int],
    stride: float,
    min_overlap: float,
    min_radius: int,
    cornernet_radius: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    batch_size, _, classes, _, _ = shape
    check_planes(labels, image_index, batch_size, classes)
    points, labels, image_index = points.contiguous(), labels.contiguous(), image_index.contiguous()
    crowd = None if crowd is None else crowd.contiguous()
    heatmaps = allocate_backend_zeros(points, shape, torch.float32, backend)
    cells, offsets, valid = _allocate_instance_outputs(points)
    get_kernels(backend).extreme_targets(
        points,
        labels,
        image_index,
        crowd,
        stride,
        min_overlap,
        min_radius,
        cornernet_radius,
        heatmaps,
        cells,
        offsets,
        valid,
    )
    return heatmaps, cells, offsets, valid
