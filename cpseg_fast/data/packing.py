"""A training batch as one byte buffer: one copy moves it to a device, where it is normalized."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpseg_fast import Polygons
from cpseg_fast.config import Config
from cpseg_fast.data.augmentation import Annotations, Sample
from cpseg_fast.data.channels import FULL_SCALE
from cpseg_fast.models.batch import Batch

FIELD_ALIGNMENT = 256  # bytes; kernels are specialized for aligned pointers


class BatchShape(NamedTuple):
    """Everything that determines the layout of a packed batch. The counts include padding."""

    image_count: int
    height: int
    width: int
    pixel_dtype: torch.dtype
    object_count: int
    part_count: int
    vertex_count: int
    channel_count: int = 3

    def list_fields(self) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        """Return the dtype and shape of each tensor in the buffer, in order."""
        return {
            "pixels": (self.pixel_dtype, (self.image_count, self.channel_count, self.height, self.width)),
            "sample_sizes": (torch.int64, (self.image_count, 2)),
            "scale": (torch.float32, (self.image_count, self.channel_count)),
            "shift": (torch.float32, (self.channel_count,)),  # normalized = pixels * scale + shift
            "points": (torch.float64, (self.vertex_count, 2)),
            "part_starts": (torch.int64, (self.part_count + 1,)),
            "instance_starts": (torch.int64, (self.object_count + 1,)),
            "holes": (torch.bool, (self.part_count,)),
            "labels": (torch.int64, (self.object_count,)),
            "image_index": (torch.int64, (self.object_count,)),
            "crowd": (torch.bool, (self.object_count,)),
            "padding": (torch.bool, (self.object_count,)),
        }

    def compute_field_bytes(self) -> list[int]:
        """Return the size in bytes of each field, rounded up to `FIELD_ALIGNMENT`."""
        return [
            FIELD_ALIGNMENT * math.ceil(dtype.itemsize * math.prod(shape) / FIELD_ALIGNMENT)
            for dtype, shape in self.list_fields().values()
        ]


class PackedBatch(NamedTuple):
    """A uint8 `buffer` with the layout that `shape` defines."""

    shape: BatchShape
    buffer: Tensor

    def to(self, device: torch.device) -> "PackedBatch":
        """Return the batch on `device`. A copy from pinned memory does not block."""
        return PackedBatch(self.shape, self.buffer.to(device, non_blocking=True))

    def view_fields(self) -> dict[str, Tensor]:
        """Return a view of the buffer for each field."""
        chunks = self.buffer.split(self.shape.compute_field_bytes())
        return {
            name: chunk.view(dtype)[: math.prod(shape)].view(shape)
            for (name, (dtype, shape)), chunk in zip(self.shape.list_fields().items(), chunks, strict=True)
        }

    def unpack(self) -> Batch:
        """Apply gain, normalization and zero padding on the buffer's device, without a host read."""
        fields = self.view_fields()
        images = fields["pixels"].to(torch.float32, memory_format=torch.channels_last, copy=True)
        images.mul_(fields["scale"][:, :, None, None]).add_(fields["shift"][:, None, None])
        height, width = self.shape.height, self.shape.width
        positions = torch.arange(max(height, width), device=images.device)
        row_is_outside, column_is_outside = (positions >= fields["sample_sizes"][:, :, None]).unbind(1)
        is_outside = row_is_outside[:, None, :height, None] | column_is_outside[:, None, None, :width]
        return Batch(
            images=images.masked_fill_(is_outside, 0),
            polygons=Polygons(
                fields["points"], fields["part_starts"], fields["instance_starts"], fields["holes"]
            ),
            labels=fields["labels"],
            image_index=fields["image_index"],
            crowd=fields["crowd"],
            padding=fields["padding"],
        )


def pack_batch(
    samples: Sequence[Sample], annotations: Annotations, shape: BatchShape, config: Config
) -> PackedBatch:
    """Write `samples` and `annotations` to a new buffer, and fill the rest of `shape` with padding."""
    batch = PackedBatch(shape, torch.zeros(sum(shape.compute_field_bytes()), dtype=torch.uint8))
    fields = {name: view.numpy() for name, view in batch.view_fields().items()}

    std = np.array(config.pixel_std)
    fields["shift"][:] = -np.array(config.pixel_mean) / std
    for i, sample in enumerate(samples):
        _, height, width = sample.pixels.shape
        fields["pixels"][i, :, :height, :width] = sample.pixels.numpy()
        fields["sample_sizes"][i] = height, width
        fields["scale"][i] = sample.gain / FULL_SCALE[sample.pixels.dtype] / std

    polygons, object_count = annotations.polygons, len(annotations.labels)
    fields["points"][: len(polygons.points)] = polygons.points.numpy()
    fields["holes"][: len(polygons.holes)] = polygons.holes.numpy()
    _write_padded_starts(fields["part_starts"], polygons.part_starts.numpy(), shape.vertex_count)
    _write_padded_starts(fields["instance_starts"], polygons.instance_starts.numpy(), shape.part_count)
    fields["labels"][:object_count] = annotations.labels.numpy()
    fields["image_index"][:object_count] = annotations.image_index.numpy()
    fields["crowd"][:object_count] = annotations.crowd.numpy()
    fields["crowd"][object_count:] = fields["padding"][object_count:] = True
    return batch


def _write_padded_starts(output: np.ndarray, starts: np.ndarray, element_count: int) -> None:
    """Copy `starts`, and divide the remaining elements evenly, so that no padding group is a long loop."""
    padding_count = len(output) - len(starts)
    output[: len(starts)] = starts
    output[len(starts) :] = (
        starts[-1] + np.arange(1, padding_count + 1) * (element_count - starts[-1]) // padding_count
    )
