"""Decoding of a dense detector's whole batch on a GPU, with one host synchronization.

Candidates and detections are stored in padded arrays of estimated capacity, with their counts on the device.
The counts reach the host together with the masks. If one exceeds its capacity, the batch is decoded again.
Kernel modules are imported on first use, because Triton is optional on a CPU.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpseg_fast import RLE
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast._dispatch.transfer import copy_to_host
from cpseg_fast.models.base import Detections, ResizeInfo
from cpseg_fast.models.dense import DenseModel, DenseOutputs
from cpseg_fast.structures.location_grid import LocationGrid

CAPACITY_HEADROOM = 1.5  # the next batch's capacity, relative to this batch's requirement
CAPACITY_DECAY = 0.875  # the smallest factor by which a capacity shrinks from one batch to the next
MAX_WINDOW_CELLS = 1 << 29  # a batch that needs more mask logits is decoded image by image, in chunks


class Capacities(NamedTuple):
    """The sizes of the padded arrays, per image."""

    candidates: int = 2048  # above the score threshold, in any one image
    detections: int = 128  # on average over the batch
    window_rows: int = 0  # of mask logits, on average over the batch
    window_width: int = 0  # of the widest window of mask logits


class PaddedDetections(NamedTuple):
    """A batch's detections in image order, followed by padding rows."""

    location_index: Tensor  # [N] into the flattened [B * L] locations; -1 in padding rows
    plane_index: Tensor  # [N]: image * class_count + label
    window_buffer_shape: tuple[int, int]  # the capacity for mask logits, as (rows, row length)
    required_window_shape: Tensor  # [2], zeroed: a model that uses that buffer stores its requirement here


class PaddedDecodingModel(DenseModel):
    """A dense model that decodes batches with the Triton detection kernels where that backend is selected."""

    capacities = Capacities()

    @abstractmethod
    def decode_padded_boxes(self, features: Tensor, location_index: Tensor, grid: LocationGrid) -> Tensor:
        """Return the boxes [M,4] that NMS compares, from the `features` [M,D] at `location_index` [M]."""

    @abstractmethod
    def prepare_padded_masks(
        self, outputs: DenseOutputs, detections: PaddedDetections, grid: LocationGrid, resize_info: ResizeInfo
    ) -> Callable[[], RLE]:
        """Launch the work that precedes the RLE op, and return a call of that op. Padding gives no pixels."""

    def supports_padded_decoding(self) -> bool:
        return True

    def decode_batch(self, outputs: DenseOutputs, resize_info: ResizeInfo) -> list[Detections]:
        if select_backend(outputs.classes) != "triton" or not self.supports_padded_decoding():
            return super().decode_batch(outputs, resize_info)
        get_kernels("triton")  # raises with the reason if Triton is unavailable

        capacities = self.capacities
        while len(outputs.classes) * capacities.window_rows * capacities.window_width <= MAX_WINDOW_CELLS:
            required, results = self._decode_within(capacities, outputs, resize_info)
            if results is not None:
                self.capacities = Capacities(*map(_estimate_capacity, capacities, required))
                return results
            capacities = Capacities(*map(max, capacities, required))
        self.capacities = type(self).capacities
        return super().decode_batch(outputs, resize_info)

    def _decode_within(
        self, capacities: Capacities, outputs: DenseOutputs, resize_info: ResizeInfo
    ) -> tuple[Capacities, list[Detections] | None]:
        """Return the required capacities, and the detections unless a requirement exceeds `capacities`."""
        from cpseg_fast.kernels.box_nms import suppress_sorted_boxes
        from cpseg_fast.kernels.detection.candidates import (
            pack_detections,
            select_candidates,
            unpack_host_keys,
        )

        config, (batch_size, location_count, class_count) = self.config, outputs.classes.shape
        candidate_limit = config.max_candidates or location_count
        detection_limit = min(config.max_detections or candidate_limit, candidate_limit)
        grid = LocationGrid(
            outputs.points,
            outputs.levels,
            self.level_scales.detach(),
            self.strides,
            *resize_info.get_ratios(),
        )

        # Everything that the host reads, apart from the masks, is in one buffer and takes one copy.
        row_count = batch_size * max(1, min(capacities.detections, detection_limit))
        section_lengths = [batch_size, batch_size, 2, row_count]
        summary = outputs.levels.new_zeros(sum(section_lengths))
        candidate_counts, kept_counts, required_window_shape, keys = summary.split(section_lengths)

        candidates = select_candidates(
            outputs.classes,
            outputs.quality,
            counts=candidate_counts,
            threshold=config.score_threshold,
            capacity=max(1, min(capacities.candidates, location_count * class_count)),
            limit=candidate_limit,
        )
        candidate_index = candidates.location_index.flatten()
        boxes = self.decode_padded_boxes(gather_features(outputs, candidate_index), candidate_index, grid)
        kept = suppress_sorted_boxes(
            boxes.view(batch_size, -1, 4),
            candidates.labels if class_count > 1 else None,
            counts=candidate_counts,
            kept_counts=kept_counts,
            threshold=config.nms_threshold,
        )
        location_index, plane_index = pack_detections(
            candidates,
            kept,
            kept_counts=kept_counts,
            keys=keys,
            limit=detection_limit,
            class_count=class_count,
        )
        detections = PaddedDetections(
            location_index=location_index,
            plane_index=plane_index,
            window_buffer_shape=(batch_size * capacities.window_rows, capacities.window_width),
            required_window_shape=required_window_shape,
        )
        encode_masks = self.prepare_padded_masks(outputs, detections, grid, resize_info)
        host_summary = copy_to_host(summary)
        masks = encode_masks().to("cpu")  # the RLE op synchronizes, which also completes `host_summary`

        host_candidate_counts, host_kept_counts, (window_rows, window_width), host_keys = np.split(
            host_summary.numpy(), np.cumsum(section_lengths[:-1])
        )
        detection_counts = np.minimum(host_kept_counts, detection_limit)
        required = Capacities(
            candidates=int(host_candidate_counts.max()),
            detections=math.ceil(detection_counts.sum() / batch_size),
            window_rows=math.ceil(window_rows / batch_size),
            window_width=int(window_width),
        )
        if any(size > capacity for size, capacity in zip(required, capacities, strict=True)):
            return required, None
        results = split_by_image(masks, *unpack_host_keys(host_keys, class_count), detection_counts)
        for image, detection_count in enumerate(host_kept_counts.tolist()):
            limits = self.get_exceeded_limits(
                dropped_candidates=host_candidate_counts[image] > candidate_limit,
                detection_count=detection_count,
            )
            results[image] = results[image]._replace(exceeded_limits=limits)
        return required, results


def gather_features(outputs: DenseOutputs, location_index: Tensor) -> Tensor:
    """Return the float32 features [M,D] at `location_index`. Padding rows get those of the last location."""
    return outputs.features.flatten(0, 1)[location_index].float()


def _estimate_capacity(previous: int, required: int) -> int:
    return math.ceil(max(CAPACITY_HEADROOM * required, CAPACITY_DECAY * previous))


def split_by_image(
    masks: RLE, scores: np.ndarray, labels: np.ndarray, counts: np.ndarray
) -> list[Detections]:
    """Split host rows into images of `counts` rows, and drop empty masks. The results share no memory."""
    bounds, starts = masks.bounds.numpy(), masks.starts.numpy()
    nonempty_rows = np.flatnonzero(np.diff(starts))
    image_starts = np.searchsorted(nonempty_rows, np.append(0, counts.cumsum()))
    starts = np.append(starts[nonempty_rows], starts[-1])
    results = []
    for first, end in pairwise(image_starts.tolist()):
        rows, mask_starts = nonempty_rows[first:end], starts[first : end + 1]
        image_masks = RLE(
            torch.from_numpy(bounds[mask_starts[0] : mask_starts[-1]].copy()),
            torch.from_numpy(mask_starts - mask_starts[0]),
            masks.size,
        )
        results.append(
            Detections(image_masks, torch.from_numpy(scores[rows]), torch.from_numpy(labels[rows]))
        )
    return results
