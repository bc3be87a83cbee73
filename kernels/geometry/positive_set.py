"""The workspace that the assignment kernels share, and the search for the m-th positive location in it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cpseg_fast.kernels.common.launch import ceil_div

UNASSIGNED = tl.constexpr(-1)
CHUNK_SIZE = tl.constexpr(512)  # locations per element of `chunk_counts_ptr`
SCAN_SIZE = tl.constexpr(1024)  # chunks or instances per iteration of a scan

# Columns of the geometry table: an instance's box, its centroid, and its box's area or -1 if it is invalid.
X0, Y0, X1, Y1, CENTER_X, CENTER_Y, AREA, GEOMETRY_COLUMN_COUNT = map(tl.constexpr, range(8))


class AssignmentWorkspace(NamedTuple):
    owners_ptr: Tensor  # [B * L] int32: the instance that is assigned to each location, or UNASSIGNED
    chunk_counts_ptr: Tensor  # int32: the number of positive locations in each chunk
    positive_counts_ptr: Tensor  # [N] int32: each instance's positives, or -1 for a crowd or invalid instance
    geometry_ptr: Tensor  # [N,GEOMETRY_COLUMN_COUNT] float64


def allocate_workspace(instance_count: int, total_locations: int, like: Tensor) -> AssignmentWorkspace:
    """Return an uninitialized workspace on the device of `like`."""
    return AssignmentWorkspace(
        owners_ptr=like.new_empty(total_locations, dtype=torch.int32),
        chunk_counts_ptr=like.new_empty(ceil_div(total_locations, CHUNK_SIZE.value), dtype=torch.int32),
        positive_counts_ptr=like.new_empty(instance_count, dtype=torch.int32),
        geometry_ptr=like.new_empty((instance_count, GEOMETRY_COLUMN_COUNT.value), dtype=torch.float64),
    )


@triton.jit
def find_positives(workspace: AssignmentWorkspace, row: tl.tensor, total_locations: tl.tensor) -> tl.tuple:
    """For each `row` m, return whether an m-th positive exists, and its flat index and instance, or zeros."""
    chunk_count = (total_locations + CHUNK_SIZE - 1) // CHUNK_SIZE
    chunk, rank_in_chunk = tl.full(row.shape, 0, tl.int64), row
    scan_start, positive_count, last_row = tl.full((), 0, tl.int64), tl.full((), 0, tl.int64), tl.max(row)
    while (scan_start < chunk_count) & (positive_count <= last_row):
        scanned = scan_start + tl.arange(0, SCAN_SIZE)
        counts = tl.load(workspace.chunk_counts_ptr + scanned, mask=scanned < chunk_count, other=0)
        is_before = (positive_count + tl.cumsum(counts, 0))[None, :] <= row[:, None]
        chunk += tl.sum(is_before.to(tl.int32), 1)
        rank_in_chunk -= tl.sum(tl.where(is_before, counts[None, :], 0), 1)
        positive_count += tl.sum(counts)
        scan_start += SCAN_SIZE

    is_valid = row < positive_count
    location = chunk[:, None] * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)[None, :]
    mask = is_valid[:, None] & (location < total_locations)
    is_positive = tl.load(workspace.owners_ptr + location, mask=mask, other=UNASSIGNED) != UNASSIGNED
    offset = tl.sum((tl.cumsum(is_positive.to(tl.int32), 1) <= rank_in_chunk[:, None]).to(tl.int32), 1)
    index = tl.where(is_valid, chunk * CHUNK_SIZE + offset, 0)
    return is_valid, index, tl.load(workspace.owners_ptr + index, mask=is_valid, other=0).to(tl.int64)
