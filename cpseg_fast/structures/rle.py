from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpseg_fast import _native
from cpseg_fast._dispatch.torch_internals import get_version_counter
from cpseg_fast._dispatch.transfer import copy_to_device, copy_to_host, synchronize
from cpseg_fast.checks import (
    INTEGER_DTYPES,
    check_tensor,
    construct_unvalidated,
    validate_float,
    validate_size,
)
from cpseg_fast.structures import ragged
from cpseg_fast.structures.allocation import allocate_empty, allocate_zeros

if TYPE_CHECKING:
    from cpseg_fast.structures.polygons import Polygons

_LABEL_DTYPES = (*INTEGER_DTYPES, torch.uint16, torch.uint32, torch.uint64)


@dataclass(frozen=True, eq=False, repr=False)
class RLE:
    """N run-length encoded masks on canvases of one size, in two flat tensors.

    An `RLE` that an op returns on a GPU carries a host copy, so `to_coco`, `areas`, `boxes` and `to("cpu")`
    do not synchronize again.

    Attributes:
        bounds: Int64 `[R]`: the positions `column * height + row` at which a mask turns on, then off, and so
            on. A mask has an even number of them, strictly increasing; the last may be `height * width`.
        starts: Int64 `[N+1]`: mask n is `bounds[starts[n]:starts[n + 1]]`.
        size: (height, width).

    Example:
        >>> masks = cpseg_fast.RLE(torch.tensor([1, 3, 0, 4]), torch.tensor([0, 2, 4]), (2, 2))
        >>> len(masks), masks[1].areas()
        (2, tensor([4]))
    """

    bounds: Tensor
    starts: Tensor
    size: tuple[int, int]

    def __post_init__(self) -> None:
        check_tensor("bounds", self.bounds, ("R",), (torch.int64,))
        check_tensor("starts", self.starts, ("N+1",), (torch.int64,), self.bounds)
        object.__setattr__(self, "size", validate_size("size", self.size))
        object.__setattr__(self, "bounds", self.bounds.contiguous())
        object.__setattr__(self, "starts", self.starts.contiguous())

    @classmethod
    def from_coco(cls, dicts: Sequence[Mapping[str, Any]]) -> RLE:
        """Parse COCO's RLE dicts.

        Args:
            dicts: N dicts of one `"size"`, whose `"counts"` are a list, str or bytes.

        Returns:
            An `RLE` of N masks on the CPU.

        Raises:
            ValueError: If an entry is malformed or has another size. The message gives its index.

        Example:
            >>> cpseg_fast.RLE.from_coco([{"size": [2, 2], "counts": [1, 2, 1]}]).bounds
            tensor([1, 3])
        """
        runs, size = _native.cpu.read_rles(dicts)
        return construct_unvalidated(cls, *runs, size)

    @classmethod
    def from_label_image(cls, label_image: Tensor | np.ndarray) -> tuple[RLE, Tensor]:
        """Encode each object of a label image, in one pass over its pixels.

        Args:
            label_image: Tensor or array `[H,W]` of any integer dtype. 0 is background, and every other value
                is one object, whether or not its pixels are connected.

        Returns:
            An `RLE` of N masks, and their values `[N]` in ascending order: int64, or uint64 for a uint64
            image. Both are on the device of `label_image`.

        Raises:
            TypeError: If `label_image` is not a tensor or array of integers.
            ValueError: If it does not have two dimensions, or if its height or width exceeds 2^20.

        Example:
            >>> masks, ids = cpseg_fast.RLE.from_label_image(torch.tensor([[70, 70, 0], [0, 3, 0]]))
            >>> ids.tolist(), masks.areas().tolist()
            ([3, 70], [1, 2])
        """
        labels = _read_label_image(label_image)
        size = validate_size("label_image's height and width", labels.shape)
        labels = np.require(labels, labels.dtype.newbyteorder("="), ["C", "ALIGNED"])
        runs, ids = _native.cpu.encode_label_image(labels, labels.itemsize, labels.dtype.kind == "i")
        ids = ids.view(torch.uint64) if labels.dtype == np.uint64 else ids
        if isinstance(label_image, Tensor) and not label_image.is_cpu:
            runs = *(copy_to_device(tensor, label_image.device) for tensor in runs), *runs
            ids = copy_to_device(ids, label_image.device)
        return make_rle(runs, size), ids

    @classmethod
    def cat(cls, batches: Sequence[RLE]) -> RLE:
        """Concatenate batches.

        Args:
            batches: `RLE`s of one size, on one device.

        Returns:
            An `RLE` with the masks of all the batches, in order.

        Raises:
            ValueError: If the non-empty batches differ in size.

        Example:
            >>> masks = cpseg_fast.encode_rle(torch.ones(2, 4, 4, dtype=torch.bool))
            >>> cpseg_fast.RLE.cat([masks, masks])
            RLE(4 masks of 4x4, on cpu)
        """
        non_empty = [batch for batch in batches if len(batch)]
        if not non_empty:
            return batches[0] if batches else cls.from_coco([])
        if len(sizes := {batch.size for batch in non_empty}) > 1:
            raise ValueError(f"batches must have one size, not {sorted(sizes)}")
        bounds = torch.cat([batch.bounds for batch in non_empty])
        return cls(
            bounds, ragged.concatenate_starts([batch.starts for batch in non_empty]), non_empty[0].size
        )

    def __len__(self) -> int:
        return self.starts.shape[0] - 1

    def __getitem__(self, index: ragged.Index) -> RLE:
        """Select masks. On a GPU this synchronizes at most once for an `RLE` that an op returned.

        Args:
            index: An integer, a slice, a sequence or tensor of indices, or a bool mask `[N]`.

        Returns:
            An `RLE` with a copy of the selected masks; a batch of one for an integer.

        Raises:
            IndexError: If an index is out of range.

        Example:
            >>> masks = cpseg_fast.encode_rle(torch.tensor([[[True, False]], [[False, False]]]))
            >>> masks[masks.areas() > 0]
            RLE(1 masks of 1x2, on cpu)
        """
        if self.bounds.is_cpu and self._get_host_copy() is None:
            starts, elements = ragged.select_groups(self.starts, index)
            return RLE(ragged.gather_elements(self.bounds, elements), starts, self.size)
        return _select_on_host(self, index)

    def __repr__(self) -> str:
        return f"RLE({len(self)} masks of {self.size[0]}x{self.size[1]}, on {self.device})"

    def __getstate__(self) -> dict[str, Any]:
        """An op's tensors are views of a larger buffer, which pickling would otherwise include."""
        if "_host_copy" not in vars(self):
            return vars(self)
        return {"bounds": self.bounds.clone(), "starts": self.starts.clone(), "size": self.size}

    @property
    def device(self) -> torch.device:
        """The device of `bounds` and `starts`."""
        return self.bounds.device

    def to(self, device: torch.device | str | int) -> RLE:
        """Move the masks to a device.

        Args:
            device: The destination.

        Returns:
            The same masks on `device`.

        Raises:
            RuntimeError: If `device` is invalid.

        Example:
            >>> cpseg_fast.encode_rle(torch.ones(1, 2, 2, dtype=torch.bool)).to("cpu")
            RLE(1 masks of 2x2, on cpu)
        """
        device = torch.device(device)
        if device.type == "cpu" and (host := self._get_host_copy()) is not None:
            return construct_unvalidated(RLE, host.bounds.clone(), host.starts.clone(), self.size)
        return construct_unvalidated(RLE, self.bounds.to(device), self.starts.to(device), self.size)

    def pin_memory(self) -> RLE:
        """Copy CPU masks to pinned memory, as a `DataLoader` with `pin_memory=True` does.

        Returns:
            The same masks in pinned memory.

        Example:
            >>> masks = cpseg_fast.encode_rle(torch.ones(1, 2, 2, dtype=torch.bool))
            >>> len(masks.pin_memory() if torch.cuda.is_available() else masks)
            1
        """
        return RLE(self.bounds.pin_memory(), self.starts.pin_memory(), self.size)

    def areas(self) -> Tensor:
        """Count each mask's set pixels.

        Returns:
            Int64 `[N]`, on the masks' device.

        Example:
            >>> cpseg_fast.encode_rle(torch.ones(1, 2, 3, dtype=torch.bool)).areas()
            tensor([6])
        """
        return copy_to_device(_native.cpu.rle_areas(self._read_on_host()), self.device)

    def boxes(self) -> Tensor:
        """Compute each mask's bounding box.

        Returns:
            Float32 `[N,4]` as (x0, y0, x1, y1) along the pixels' edges, on the masks' device. An empty mask
            has zeros.

        Example:
            >>> cpseg_fast.encode_rle(torch.ones(1, 2, 3, dtype=torch.bool)).boxes()
            tensor([[0., 0., 3., 2.]])
        """
        return copy_to_device(_native.cpu.rle_boxes(self._read_on_host()).view(-1, 4), self.device)

    def decode(self) -> Tensor:
        """Materialize dense masks.

        Returns:
            Bool `[N,H,W]`, on the masks' device.

        Example:
            >>> cpseg_fast.RLE.from_coco([{"size": [1, 3], "counts": [1, 2]}]).decode()
            tensor([[[False,  True,  True]]])
        """
        if not self.bounds.is_cpu:
            return expand_runs(self)
        masks = allocate_zeros((len(self), *self.size), torch.bool)
        _native.cpu.decode_rle(self, masks)
        return masks

    def to_coco(self) -> list[dict[str, Any]]:
        """Write COCO's compressed RLE, exactly as pycocotools does.

        Returns:
            For each mask, a JSON-serializable `{"size": [H, W], "counts": str}`.

        Example:
            >>> cpseg_fast.encode_rle(torch.ones(1, 2, 3, dtype=torch.bool)).to_coco()
            [{'size': [2, 3], 'counts': '06'}]
        """
        return _native.cpu.write_rles(self._read_on_host(), False)

    def to_label_image(self) -> Tensor:
        """Draw all masks into one image.

        Returns:
            Int32 `[H,W]` on the masks' device. Background is 0 and mask n is n + 1. Where masks overlap, the
            first wins.

        Example:
            >>> masks = torch.tensor([[[1, 1, 0, 0]], [[0, 1, 1, 0]]], dtype=torch.bool)
            >>> cpseg_fast.encode_rle(masks).to_label_image()
            tensor([[1, 1, 2, 0]], dtype=torch.int32)
        """
        host = self._read_on_host()
        label_image = allocate_empty(host.bounds, self.size, torch.int32)
        _native.cpu.decode_label_image(host, label_image)
        return copy_to_device(label_image, self.device)

    def to_polygons(self, tolerance: float = 0.0) -> Polygons:
        """Trace the masks along their pixel boundaries.

        Each 4-connected region gives one exterior part, which its holes follow.

        Args:
            tolerance: With 0, `rasterize_rle` is the exact inverse and no part touches itself. Otherwise each
                part is simplified to within this distance in pixels, and may then intersect itself or another
                part. No part is dropped.

        Returns:
            `Polygons` with N instances, on the masks' device. An empty mask has no parts.

        Raises:
            ValueError: If `tolerance` is negative or NaN.

        Example:
            >>> masks = cpseg_fast.encode_rle(torch.ones(1, 20, 20, dtype=torch.bool).tril())
            >>> masks.to_polygons(), masks.to_polygons(tolerance=1.0)
            (Polygons(1 instances, 42 points, on cpu), Polygons(1 instances, 4 points, on cpu))
        """
        from cpseg_fast.structures.polygons import Polygons  # that module imports this one

        tolerance = validate_float("tolerance", tolerance, 0)
        return Polygons._from_flat(*_native.cpu.rle_to_polygons(self._read_on_host(), tolerance)).to(
            self.device
        )

    def _get_versions(self) -> tuple[int, int]:
        return get_version_counter(self.bounds), get_version_counter(self.starts)

    def _get_host_copy(self) -> RLE | None:
        """Return the host copy that came with these tensors, unless they were modified in place since."""
        host_copy: _HostCopy | None = vars(self).get("_host_copy")
        return host_copy.masks if host_copy and host_copy.versions == self._get_versions() else None

    def _read_on_host(self) -> RLE:
        """Return these masks on the CPU, for reading only. Synchronizes at most once."""
        if (host := self._get_host_copy()) is not None:
            return host
        if self.bounds.is_cpu:
            return self
        host = construct_unvalidated(RLE, copy_to_host(self.bounds), copy_to_host(self.starts), self.size)
        synchronize(self.device)
        return host


class _HostCopy(NamedTuple):
    masks: RLE
    versions: tuple[int, int]  # of the device's `bounds` and `starts` when the copy was made


def make_rle(runs: Sequence[Tensor], size: tuple[int, int]) -> RLE:
    """Wrap a kernel's `bounds` and `starts`, and the host copies of them that a GPU backend appends."""
    bounds, starts, *host_runs = runs
    masks = construct_unvalidated(RLE, bounds, starts, size)
    if host_runs:
        vars(masks)["_host_copy"] = _HostCopy(make_rle(host_runs, size), masks._get_versions())
    return masks


def _read_label_image(label_image: Any) -> np.ndarray:
    """Return a validated [H,W] array of integers. Synchronizes once for a tensor on a GPU."""
    if not isinstance(label_image, np.ndarray):
        check_tensor("label_image", label_image, ("H", "W"), _LABEL_DTYPES)
        host = label_image if label_image.is_cpu else copy_to_host(label_image)
        synchronize(label_image.device)
        return host.numpy()
    if label_image.dtype.kind not in "iu":
        raise TypeError(f"label_image must have an integer dtype, not {label_image.dtype}")
    if label_image.ndim != 2:
        raise ValueError(f"label_image must have shape [H, W], not {list(label_image.shape)}")
    return label_image


def _select_on_host(masks: RLE, index: ragged.Index) -> RLE:
    """`masks[index]` for a GPU. The result's length must reach the host in any case, so the host selects."""
    if isinstance(index, Tensor):
        device, index = index.device, copy_to_host(index)
        synchronize(device)
        index = index.numpy().astype(bool) if index.dtype == torch.uint8 else index.numpy()
    host = masks._read_on_host()
    starts = host.starts.numpy()
    first = starts[:-1][index].reshape(-1)
    lengths = starts[1:][index].reshape(-1) - first
    ends = lengths.cumsum()
    elements = np.repeat(first + lengths - ends, lengths) + np.arange(lengths.sum())
    host_values = torch.from_numpy(np.concatenate([[0], ends, host.bounds.numpy()[elements]]))
    values, start_count = copy_to_device(host_values, masks.device), len(ends) + 1
    runs = values[start_count:], values[:start_count], host_values[start_count:], host_values[:start_count]
    return make_rle(runs, masks.size)


def check_rle(name: str, masks: Any) -> None:
    if not isinstance(masks, RLE):
        raise TypeError(
            f"{name} must be an RLE, not {type(masks).__name__}: see RLE.from_coco and encode_rle"
        )


def expand_runs(rle: RLE) -> Tensor:
    """`RLE.decode` in plain PyTorch: each bound adds +1 or -1 to a prefix sum along its column."""
    mask_count, (height, width), bounds = len(rle), rle.size, rle.bounds
    area, mask_index = height * width, ragged.get_group_indices(rle.starts, bounds)
    # The extra element receives the bounds that lie at the end of a mask.
    deltas = bounds.new_zeros(mask_count * area + 1, dtype=torch.int8)
    pixels = deltas[:-1].view(mask_count, height, width)
    if pixels.numel():
        pixel_index = mask_index * area + bounds % height * width + bounds // height
        signs = 1 - 2 * (torch.arange(len(bounds), device=rle.device) % 2)
        deltas[pixel_index.where(bounds < area, -1)] = signs.char()
        # A column's first pixel is set if an odd number of bounds lie at or before it.
        column_starts = torch.arange(0, mask_count * area, height, device=rle.device)
        preceding_counts = torch.searchsorted(mask_index * area + bounds, column_starts, right=True)
        pixels[:, 0] = preceding_counts.view(mask_count, width) % 2
    return pixels.cumsum_(1).view(torch.bool)
