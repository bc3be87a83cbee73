"""Score thresholding and sorting before NMS, and the packing of a batch's detections after it.

A candidate is an int64 key: the bits of its float32 score above the complement of its index into [L * C].
Descending keys are therefore descending scores, with ties in ascending index order. Key 0 is padding.
"""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import ceil_div, define_kernel, launch_kernel, select_block_size
from cpseg_fast.kernels.common.primitives import get_block_offsets

INDEX_BITS = tl.constexpr(33)  # a score of at most 1.0 has 30 significant bits
INDEX_MASK = tl.constexpr((1 << 33) - 1)


class Candidates(NamedTuple):
    """Each image's candidates in descending score order, as contiguous int64 [B,K] tensors."""

    keys: Tensor
    location_index: Tensor
    labels: Tensor


def select_candidates(
    class_logits: Tensor,
    quality_logits: Tensor,
    *,
    counts: Tensor,
    threshold: float,
    capacity: int,
    limit: int,
) -> Candidates:
    """Return the best `limit` entries of each image's `class_logits` [B,L,C] that score above `threshold`.

    Adds the number above `threshold` to `counts` [B]. If that exceeds `capacity`, the result is incomplete.
    """
    batch_size, location_count, class_count = class_logits.shape
    unsorted_keys = counts.new_zeros((batch_size, capacity))
    block_size = select_block_size(512, interpreted=1 << 14)
    blocks_per_image = ceil_div(location_count * class_count, block_size)
    launch_kernel(
        compact_candidates_kernel,
        batch_size * blocks_per_image,
        class_logits_ptr=class_logits.contiguous(),
        quality_logits_ptr=quality_logits.contiguous(),
        keys_ptr=unsorted_keys,
        counts_ptr=counts,
        location_count=location_count,
        class_count=class_count,
        blocks_per_image=blocks_per_image,
        capacity=capacity,
        threshold=threshold,
        BLOCK_SIZE=block_size,
    )
    row_length = min(capacity, limit)
    candidates = Candidates(*counts.new_empty((3, batch_size, row_length)))
    launch_kernel(
        unpack_candidates_kernel,
        ceil_div(batch_size * row_length, block_size),
        sorted_keys_ptr=unsorted_keys.sort(1, descending=True).values,
        keys_ptr=candidates.keys,
        location_index_ptr=candidates.location_index,
        labels_ptr=candidates.labels,
        element_count=batch_size * row_length,
        row_length=row_length,
        capacity=capacity,
        location_count=location_count,
        class_count=class_count,
        BLOCK_SIZE=block_size,
    )
    return candidates


def pack_detections(
    candidates: Candidates, kept: Tensor, *, kept_counts: Tensor, keys: Tensor, limit: int, class_count: int
) -> tuple[Tensor, Tensor]:
    """Concatenate the first `min(kept_counts[b], limit)` of each image's `kept` candidates into `keys` [N].

    Returns their `location_index` [N] and `image * class_count + label` [N], which is 0 in padding rows.
    """
    batch_size, row_length = kept.shape
    location_index, plane_index = keys.new_empty((2, len(keys)))
    launch_kernel(
        pack_detections_kernel,
        batch_size + 1,
        candidate_keys_ptr=candidates.keys,
        candidate_location_index_ptr=candidates.location_index,
        candidate_labels_ptr=candidates.labels,
        kept_ptr=kept,
        kept_counts_ptr=kept_counts,
        keys_ptr=keys,
        location_index_ptr=location_index,
        plane_index_ptr=plane_index,
        batch_size=batch_size,
        row_length=row_length,
        limit=limit,
        capacity=len(keys),
        class_count=class_count,
        BLOCK_SIZE=512,
    )
    return location_index, plane_index


def unpack_host_keys(keys: np.ndarray, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the float32 scores and int64 labels of `keys`."""
    scores = (keys >> INDEX_BITS.value).astype(np.int32).view(np.float32)
    return scores, (~keys & INDEX_MASK.value) % class_count


@triton.jit
def _load_probability(logits_ptr: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`torch.sigmoid`'s formula. Unlike `tl.sigmoid`, it rounds the quotient correctly."""
    denominator = 1.0 + tl.exp(-tl.load(logits_ptr, mask=mask, other=0.0).to(tl.float32))
    return tl.div_rn(tl.full(denominator.shape, 1.0, tl.float32), denominator)


@define_kernel()
def compact_candidates_kernel(
    class_logits_ptr: tl.tensor,
    quality_logits_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    location_count: tl.int64,
    class_count: tl.int64,
    blocks_per_image: tl.int32,
    capacity: tl.int64,
    threshold: tl.float32,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Append the keys above `threshold` to their image's row, in any order."""
    image = (tl.program_id(0) // blocks_per_image).to(tl.int64)
    index = (tl.program_id(0) % blocks_per_image).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    location = index // class_count
    mask = location < location_count
    score = _load_probability(class_logits_ptr + image * location_count * class_count + index, mask)
    score *= _load_probability(quality_logits_ptr + image * location_count + location, mask)
    is_selected = mask & (score > threshold)
    selected_count = tl.sum(is_selected.to(tl.int32))
    if selected_count > 0:
        first_slot = tl.atomic_add(counts_ptr + image, selected_count.to(tl.int64), sem="relaxed")
        slot = first_slot + tl.cumsum(is_selected.to(tl.int32), 0) - 1
        key = (score.to(tl.int32, bitcast=True).to(tl.int64) << INDEX_BITS) | (index ^ INDEX_MASK)
        tl.store(keys_ptr + image * capacity + slot, key, mask=is_selected & (slot < capacity))


@define_kernel()
def unpack_candidates_kernel(
    sorted_keys_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    location_index_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    element_count: tl.int64,
    row_length: tl.int64,
    capacity: tl.int64,
    location_count: tl.int64,
    class_count: tl.int64,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    offset = get_block_offsets(BLOCK_SIZE)
    mask = offset < element_count
    image = offset // row_length
    key = tl.load(sorted_keys_ptr + image * capacity + offset % row_length, mask=mask, other=0)
    index = (key & INDEX_MASK) ^ INDEX_MASK
    location_index = tl.where(key > 0, image * location_count + index // class_count, -1)
    tl.store(keys_ptr + offset, key, mask=mask)
    tl.store(location_index_ptr + offset, location_index, mask=mask)
    tl.store(labels_ptr + offset, index % class_count, mask=mask)


@define_kernel()
def pack_detections_kernel(
    candidate_keys_ptr: tl.tensor,
    candidate_location_index_ptr: tl.tensor,
    candidate_labels_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    kept_counts_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    location_index_ptr: tl.tensor,
    plane_index_ptr: tl.tensor,
    batch_size: tl.int64,
    row_length: tl.int64,
    limit: tl.int64,
    capacity: tl.int64,
    class_count: tl.int64,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program for each image, and a last one that writes the padding rows."""
    image, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SIZE)
    first_row, block_start = tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    while block_start < image:
        counts = tl.load(kept_counts_ptr + block_start + lane, mask=block_start + lane < image, other=0)
        first_row += tl.sum(tl.minimum(counts, limit))
        block_start += BLOCK_SIZE

    count = tl.minimum(tl.load(kept_counts_ptr + image, mask=image < batch_size, other=0), limit)
    end_row = tl.where(image < batch_size, tl.minimum(first_row + count, capacity), capacity)
    block_start = first_row
    while block_start < end_row:
        row = block_start + lane
        mask, is_detection = row < end_row, row - first_row < count
        rank = tl.load(kept_ptr + image * row_length + row - first_row, mask=is_detection, other=0)
        candidate = image * row_length + rank
        key = tl.load(candidate_keys_ptr + candidate, mask=is_detection, other=0)
        location_index = tl.load(candidate_location_index_ptr + candidate, mask=is_detection, other=-1)
        label = tl.load(candidate_labels_ptr + candidate, mask=is_detection, other=0)
        tl.store(keys_ptr + row, key, mask=mask)
        tl.store(location_index_ptr + row, location_index, mask=mask)
        tl.store(plane_index_ptr + row, tl.where(is_detection, image * class_count + label, 0), mask=mask)
        block_start += BLOCK_SIZE
