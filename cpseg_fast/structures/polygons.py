from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cpseg_fast import _native
from cpseg_fast._dispatch.eager import is_eager
from cpseg_fast.checks import (
    MASK_DTYPES,
    MAX_COORDINATE,
    NUMERIC_DTYPES,
    check_tensor,
    construct_unvalidated,
    validate_size,
)
from cpseg_fast.structures import ragged
from cpseg_fast.structures.rle import make_rle


@dataclass(frozen=True, eq=False, repr=False)
class Polygons:
    """A ragged batch of N instance outlines, each with any number of parts and holes, in four flat tensors.

    An instance with no parts or with a non-finite coordinate is empty: its mask has no pixels, its box, area
    and centroid are zeros, and it has no positive locations. `len(polygons)` is N.

    Attributes:
        points: Float64 tensor `[V,2]` of `(x, y)` vertices.
        part_starts: Int64 tensor `[P+1]`. Part p is `points[part_starts[p]:part_starts[p + 1]]`.
        instance_starts: Int64 tensor `[N+1]`. Instance n has the parts from `instance_starts[n]` up to, but
            excluding, `instance_starts[n + 1]`.
        holes: Bool tensor `[P]`. True for the parts that are holes.

    Raises:
        TypeError: If a field is not a tensor of its dtype.
        ValueError: If the fields' shapes or devices are inconsistent.

    Example:
        >>> square, triangle = [0, 0, 0, 9, 9, 9, 9, 0], [12, 2, 18, 2, 18, 8]
        >>> polygons = cpseg_fast.Polygons.from_coco([[square], [square, triangle]])
        >>> len(polygons), polygons.part_starts.tolist(), polygons.instance_starts.tolist()
        (2, [0, 4, 8, 11], [0, 1, 3])
    """

    points: Tensor
    part_starts: Tensor
    instance_starts: Tensor
    holes: Tensor

    def __post_init__(self) -> None:
        check_tensor("points", self.points, ("V", 2), (torch.float64,))
        check_tensor("holes", self.holes, ("P",), (torch.bool,), self.points)
        check_tensor("part_starts", self.part_starts, (self.holes.shape[0] + 1,), (torch.int64,), self.points)
        check_tensor("instance_starts", self.instance_starts, ("N+1",), (torch.int64,), self.points)
        for name in ("points", "part_starts", "instance_starts", "holes"):
            if not getattr(self, name).is_contiguous():
                object.__setattr__(self, name, getattr(self, name).contiguous())

    @classmethod
    def from_coco(cls, segmentations: Sequence[Any]) -> Polygons:
        """Parse COCO segmentations, which may mix polygons and RLEs.

        Args:
            segmentations: One entry for each instance: a list of flat `[x0, y0, x1, y1, ...]` polygons, or
                an RLE dict whose counts are a list, str or bytes. Polygons with fewer than three points are
                dropped, and RLEs are traced as in `from_masks`.

        Returns:
            `Polygons` on the CPU.

        Raises:
            ValueError: If an entry is malformed. The message contains its index.

        Example:
            >>> cpseg_fast.Polygons.from_coco([[[0, 0, 0, 4, 6, 4]], {"size": [2, 2], "counts": [1, 1, 2]}])
            Polygons(2 instances, 7 points, on cpu)
        """
        return cls._from_flat(*_native.cpu.read_segmentations(segmentations))

    @classmethod
    def from_masks(cls, masks: Tensor) -> Polygons:
        """Trace masks along their pixel boundaries, including holes. `rasterize` is the exact inverse.

        Args:
            masks: Bool or uint8 tensor `[N,H,W]`; nonzero is foreground.

        Returns:
            `Polygons` with N instances, on the device of `masks`.

        Raises:
            TypeError: If `masks` is not a bool or uint8 tensor.
            ValueError: If `masks` does not have three dimensions, or if its height or width exceeds 2^20.

        Example:
            >>> masks = torch.rand(3, 8, 8) > 0.5
            >>> torch.equal(cpseg_fast.rasterize(cpseg_fast.Polygons.from_masks(masks), (8, 8)), masks)
            True
        """
        check_tensor("masks", masks, ("N", "H", "W"), MASK_DTYPES)
        size = validate_size("masks' height and width", masks.shape[1:])
        rle = make_rle(_native.cpu.encode_rle(masks.cpu()), size)
        return cls._from_flat(*_native.cpu.trace_rle(rle)).to(masks.device)

    @classmethod
    def from_contours(cls, contours: Tensor) -> Polygons:
        """Convert contours to instances of one part each. The result is detached from autograd.

        Args:
            contours: Numeric tensor `[N,K,2]` of `(x, y)` vertices.

        Returns:
            `Polygons` with N instances, on the device of `contours`.

        Raises:
            TypeError: If `contours` is not a numeric tensor.
            ValueError: If `contours` does not have shape `[N,K,2]`.

        Example:
            >>> cpseg_fast.Polygons.from_contours(torch.rand(5, 36, 2))
            Polygons(5 instances, 180 points, on cpu)
        """
        return _convert_contours("contours", contours)

    @classmethod
    def cat(cls, batches: Sequence[Polygons]) -> Polygons:
        """Concatenate batches.

        Args:
            batches: Any number of `Polygons` on one device.

        Returns:
            `Polygons` with the instances of all batches, in order.

        Raises:
            RuntimeError: If the batches are on different devices.

        Example:
            >>> polygons = cpseg_fast.Polygons.from_coco([[[0, 0, 0, 4, 6, 4, 6, 0]]])
            >>> cpseg_fast.Polygons.cat([polygons, polygons])
            Polygons(2 instances, 8 points, on cpu)
        """
        if not batches:
            return cls.from_coco([])
        points, part_starts, instance_starts, holes = zip(
            *(batch.get_tensors() for batch in batches), strict=True
        )
        return cls(
            torch.cat(points),
            ragged.concatenate_starts(part_starts),
            ragged.concatenate_starts(instance_starts),
            torch.cat(holes),
        )

    @classmethod
    def _from_flat(
        cls, coordinates: Tensor, part_starts: Tensor, instance_starts: Tensor, holes: Tensor
    ) -> Polygons:
        return construct_unvalidated(cls, coordinates.view(-1, 2), part_starts, instance_starts, holes)

    def __len__(self) -> int:
        return self.instance_starts.shape[0] - 1

    def __getitem__(self, index: ragged.Index) -> Polygons:
        """Select instances.

        Args:
            index: An integer, a slice, a sequence or tensor of indices, or a bool mask `[N]`.

        Returns:
            `Polygons` with a copy of the selected instances; a batch of one for an integer.

        Raises:
            IndexError: If an index is out of range.

        Example:
            >>> polygons = cpseg_fast.Polygons.from_coco([[[0, 0, 0, 4, 6, 4]], [[0, 0, 0, 2, 2, 2]]])
            >>> polygons[[1, 0]].areas().tolist()
            [2.0, 12.0]
        """
        instance_starts, parts = ragged.select_groups(self.instance_starts, index)
        part_starts, points = ragged.select_groups(self.part_starts, parts)
        return Polygons(
            ragged.gather_elements(self.points, points),
            part_starts,
            instance_starts,
            ragged.gather_elements(self.holes, parts),
        )

    def __repr__(self) -> str:
        return f"Polygons({len(self)} instances, {len(self.points)} points, on {self.device})"

    @property
    def device(self) -> torch.device:
        """The device of the four tensors."""
        return self.points.device

    def get_tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Internal: return the fields in the order of POLYGONS_SCHEMA."""
        return self.points, self.part_starts, self.instance_starts, self.holes

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Polygons:
        """Move the polygons to a device.

        Args:
            device: The destination. If it does not support float64, the CPU is used instead.
            non_blocking: Whether the copies are asynchronous, as in `Tensor.to`.

        Returns:
            `Polygons` with the same instances.

        Raises:
            RuntimeError: If `device` is not a valid device.

        Example:
            >>> cpseg_fast.Polygons.from_contours(torch.rand(5, 36, 2)).to("cpu").device
            device(type='cpu')
        """
        device = get_geometry_device(torch.device(device))
        return construct_unvalidated(
            Polygons, *(tensor.to(device, non_blocking=non_blocking) for tensor in self.get_tensors())
        )

    def pin_memory(self) -> Polygons:
        """Copy the polygons to pinned memory. A `DataLoader` with `pin_memory=True` calls this method.

        Returns:
            `Polygons` with the same instances.

        Raises:
            RuntimeError: If no accelerator is available.

        Example:
            >>> polygons = cpseg_fast.Polygons.from_coco([[[0, 0, 0, 4, 6, 4, 6, 0]]])
            >>> if torch.cuda.is_available():
            ...     polygons = polygons.pin_memory().to("cuda", non_blocking=True)
        """
        return Polygons(*(tensor.pin_memory() for tensor in self.get_tensors()))

    def to_coco(self) -> list[list[list[float]]]:
        """Write COCO's polygon segmentations, which cannot represent holes.

        Returns:
            For each instance, a JSON-serializable list of flat `[x0, y0, x1, y1, ...]` polygons. Parts with
            fewer than three points are omitted, and an empty instance gives an empty list.

        Raises:
            ValueError: If an instance has a hole. The message contains its index.

        Example:
            >>> cpseg_fast.Polygons.from_contours(torch.tensor([[[0, 0], [0, 4], [6, 4]]])).to_coco()
            [[[0.0, 0.0, 0.0, 4.0, 6.0, 4.0]]]
        """
        host = self.to("cpu")
        if host.holes.any():
            index = int(ragged.get_group_indices(host.instance_starts, host.holes)[host.holes][0])
            raise ValueError(
                f"instance {index} has a hole, which COCO's polygons cannot represent; "
                "write RLE instead, with rasterize_rle(polygons, size).to_coco()"
            )
        coordinates = host.points.flatten().tolist()
        parts = [coordinates[2 * begin : 2 * end] for begin, end in pairwise(host.part_starts.tolist())]
        ranges = zip(pairwise(host.instance_starts.tolist()), host.is_empty().tolist(), strict=True)
        return [
            [] if is_empty else [part for part in parts[begin:end] if len(part) >= 6]
            for (begin, end), is_empty in ranges
        ]

    def transform(self, matrix: Tensor | ArrayLike) -> Polygons:
        """Apply an affine transform: `(x, y)` becomes `matrix @ (x, y, 1)`. The result is not clipped.

        Args:
            matrix: Numeric tensor, array or nested list: `[2,3]`, or `[N,2,3]` with one matrix for each
                instance. It is converted to float64 on the polygons' device.

        Returns:
            `Polygons` with the same parts and holes.

        Raises:
            TypeError: If `matrix` is not numeric.
            ValueError: If `matrix` has another shape.

        Example:
            >>> polygons = cpseg_fast.Polygons.from_coco([[[0, 0, 0, 4, 6, 4]]])
            >>> polygons.transform([[-1, 0, 10], [0, 1, 0]]).boxes().tolist()  # flips an image of width 10
            [[4.0, 0.0, 10.0, 4.0]]
        """
        matrices = _convert_matrices(matrix, len(self), self.device)
        if self._can_use_native_kernels() and is_eager(matrices) and not matrices.requires_grad:
            points = _native.cpu.transform_polygons(self, matrices).view(-1, 2)
        else:
            matrices = matrices[ragged.get_group_indices(self.get_point_starts(), self.points)]
            x, y = self.points[:, :1], self.points[:, 1:]
            points = matrices[..., 0] * x + matrices[..., 1] * y + matrices[..., 2]
        return construct_unvalidated(Polygons, points, self.part_starts, self.instance_starts, self.holes)

    def compute_next_point_indices(self) -> Tensor:
        """Internal: return the index [V] of the next vertex of each vertex, cyclically within its part."""
        part = ragged.get_group_indices(self.part_starts, self.points)
        next_index = torch.arange(1, len(part) + 1, device=self.device)
        return next_index.where(next_index < self.part_starts[part + 1], self.part_starts[part])

    def get_point_starts(self) -> Tensor:
        """Internal: return the index [N+1] of each instance's first vertex."""
        return self.part_starts[self.instance_starts]

    def sanitize_points(self) -> Tensor:
        """Internal: return the points [V,2] clamped, and zeroed in instances with a non-finite coordinate."""
        finite = _reduce_segments(self.points * 0, "sum", self.get_point_starts()).sum(1, keepdim=True) == 0
        return self.points.clamp(-MAX_COORDINATE, MAX_COORDINATE).where(
            finite[ragged.get_group_indices(self.get_point_starts(), self.points)], 0
        )

    def is_empty(self) -> Tensor:
        """Test which instances have no vertices or a non-finite coordinate.

        Returns:
            Bool tensor `[N]`.

        Example:
            >>> cpseg_fast.Polygons.from_coco([[[0, 0, 0, 4, 6, 4]], []]).is_empty().tolist()
            [False, True]
        """
        starts = self.get_point_starts()
        return (starts.diff() == 0) | _reduce_segments(self.points * 0, "sum", starts).sum(1).isnan()

    def boxes(self) -> Tensor:
        """Compute the bounding boxes.

        Returns:
            Float64 tensor `[N,4]` of `(x0, y0, x1, y1)`.

        Example:
            >>> polygons = cpseg_fast.Polygons.from_coco([[[0, 0, 0, 4, 6, 4, 6, 0]]])
            >>> polygons.boxes().tolist()
            [[0.0, 0.0, 6.0, 4.0]]
        """
        if self._can_use_native_kernels():
            return _native.cpu.polygon_boxes(self).view(-1, 4)
        points, starts = self.sanitize_points(), self.get_point_starts()
        boxes = torch.cat(
            [_reduce_segments(points, "min", starts), _reduce_segments(points, "max", starts)], 1
        )
        return boxes.nan_to_num(posinf=0, neginf=0)

    def areas(self) -> Tensor:
        """Compute the shoelace area of each instance's parts minus that of its holes.

        Returns:
            Float64 tensor `[N]`.

        Example:
            >>> polygons = cpseg_fast.Polygons.from_coco([[[0, 0, 0, 4, 6, 4, 6, 0]]])
            >>> polygons.areas().tolist()
            [24.0]
        """
        if self._can_use_native_kernels():
            return _native.cpu.polygon_areas(self)
        return self._compute_moments()[0][:, 0] / 2

    def centroids(self) -> Tensor:
        """Compute each instance's area centroid, or the mean of its vertices if it has no area.

        Returns:
            Float64 tensor `[N,2]` of `(x, y)` points.

        Example:
            >>> polygons = cpseg_fast.Polygons.from_coco([[[0, 0, 0, 4, 6, 4, 6, 0]]])
            >>> polygons.centroids().tolist()
            [[3.0, 2.0]]
        """
        if self._can_use_native_kernels():
            return _native.cpu.polygon_centroids(self).view(-1, 2)
        moments, anchors, relative = self._compute_moments()
        starts, boxes = self.get_point_starts(), self.boxes()
        mean = _reduce_segments(relative, "sum", starts) / starts.diff().clamp(min=1)[:, None]
        # A smaller area is the rounding error of collinear points.
        tolerance = 1e-10 * (boxes[:, 2:] - boxes[:, :2]).square().sum(1, keepdim=True)
        return anchors + (moments[:, 1:] / (3 * moments[:, :1])).where(moments[:, :1] > tolerance, mean)

    def _can_use_native_kernels(self) -> bool:
        """Return whether the C++ kernels apply. Other devices, autograd and tracing use PyTorch ops."""
        return is_eager(self.points) and self.points.is_cpu and not self.points.requires_grad

    def _compute_moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the shoelace moments [N,3], each instance's first point [N,2], and relative points [V,2]."""
        points, starts = self.sanitize_points(), self.get_point_starts()
        anchors = torch.cat([points, points.new_zeros(1, 2)])[starts[:-1].where(starts.diff() > 0, -1)]
        a = points - anchors[ragged.get_group_indices(starts, points)]
        b = a[self.compute_next_point_indices()]
        cross = a[:, :1] * b[:, 1:] - a[:, 1:] * b[:, :1]
        parts = _reduce_segments(torch.cat([cross, (a + b) * cross], 1), "sum", self.part_starts)
        sign = parts[:, :1].sign() * (1 - 2 * self.holes[:, None])
        return _reduce_segments(parts * sign, "sum", self.instance_starts), anchors, a


def get_geometry_device(device: torch.device) -> torch.device:
    """Return the device on which float64 arithmetic runs for tensors on `device`."""
    return torch.device("cpu") if device.type == "mps" else device


def as_polygons(name: str, shapes: Polygons | Tensor) -> Polygons:
    """Return `shapes` as Polygons, converting contours [N,K,2]. `name` is used in error messages."""
    if isinstance(shapes, Polygons):
        return shapes
    if not isinstance(shapes, Tensor):
        raise TypeError(f"{name} must be Polygons or a tensor [N, K, 2], not {type(shapes).__name__}")
    return _convert_contours(name, shapes)


def _convert_contours(name: str, contours: Tensor) -> Polygons:
    check_tensor(name, contours, ("N", "K", 2), NUMERIC_DTYPES)
    count, vertex_count, _ = contours.shape
    index = torch.arange(count + 1, device=contours.device)
    holes = torch.zeros(count, dtype=torch.bool, device=contours.device)
    points = contours.detach().double().contiguous().view(-1, 2)
    return construct_unvalidated(Polygons, points, index * vertex_count, index, holes)


def _convert_matrices(matrix: Tensor | ArrayLike, count: int, device: torch.device) -> Tensor:
    """Validate the argument of `Polygons.transform`, and return it as float64 [count,2,3]."""
    if not isinstance(matrix, Tensor):
        array = np.asarray(matrix)
        if array.dtype.kind not in "iuf":
            raise TypeError(f"matrix must be numeric, not {array.dtype}")
        matrix = torch.from_numpy(array.astype(np.float64))
    check_tensor("matrix", matrix, (count, 2, 3) if matrix.ndim > 2 else (2, 3), NUMERIC_DTYPES)
    return matrix.to(device, torch.float64).expand(count, 2, 3)


def _reduce_segments(values: Tensor, reduction: str, starts: Tensor) -> Tensor:
    """Reduce each segment of rows in a deterministic order, which index_add does not guarantee on a GPU."""
    if len(starts) == 1:
        return values[:0]
    return torch.segment_reduce(values, reduction, offsets=starts, unsafe=True)
