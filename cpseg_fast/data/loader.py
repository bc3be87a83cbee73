"""Produces batches in worker processes, in step order."""

import gc
import mmap
import os
import sys
from collections.abc import Generator, Iterable
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from cpseg_fast.data.batches import Batches, PackedBatches
from cpseg_fast.data.packing import BatchShape, PackedBatch
from cpseg_fast.models.batch import Batch

MAX_DEFAULT_WORKERS = 12
PREFETCH_FACTOR = 2  # batches in flight for each worker
SLOT_ANNOTATION_BYTES = 16 << 20
# Python's default, forkserver, would copy the dataset and run the user's script again in each worker.
USE_FORK = sys.platform == "linux"


def select_worker_count(device: torch.device) -> int:
    """Return the default number of workers: 0 on a CPU, where the network needs every core.

    Otherwise the cores in this process's affinity mask are divided among the processes of this machine, and
    one is left for the training loop.
    """
    if device.type == "cpu":
        return 0
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores_per_process = core_count // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(MAX_DEFAULT_WORKERS, cores_per_process - 1))


def stream_batches(batches: Batches, first_step: int) -> Generator[Batch, None, None]:
    """Yield the batches from `first_step` on. Closing the generator stops the workers."""
    yield from _create_loader(batches, first_step, batches.worker_count)


def stream_packed_batches(
    batches: PackedBatches, first_step: int, *, pin_memory: bool
) -> Generator[PackedBatch, None, None]:
    """Like `stream_batches`. With `pin_memory`, the buffers are page-locked."""
    slots = SharedSlots(batches)
    for step, message in enumerate(_create_loader(slots, first_step, batches.worker_count), first_step):
        shape, data = slots.read_batch(step, message)
        buffer = torch.empty(len(data), dtype=torch.uint8, pin_memory=pin_memory)
        buffer.numpy()[:] = data  # single-threaded, unlike copy_, because the workers occupy the other cores
        yield PackedBatch(shape, buffer)


class SharedSlots(torch.utils.data.Dataset[BatchShape | PackedBatch]):
    """A ring of anonymous shared mappings, through which forked workers return their buffers.

    DataLoader's own transport creates a file in /dev/shm and passes its descriptor for every tensor, which
    is slow next to a step of a small network, and Docker limits /dev/shm to 64 MB. An anonymous mapping does
    not count toward that limit, and only the pages that are written take memory.
    """

    def __init__(self, batches: PackedBatches) -> None:
        self.batches = batches
        config = batches.config
        max_pixel_count = config.batch_size * config.channel_count * max(batches.buckets.sides) ** 2
        slot_bytes = torch.float32.itemsize * max_pixel_count + SLOT_ANNOTATION_BYTES
        # One slot for each batch in flight, and one for the batch that is being read.
        slot_count = PREFETCH_FACTOR * batches.worker_count + 1 if USE_FORK and batches.worker_count else 0
        self.slots = [np.frombuffer(mmap.mmap(-1, slot_bytes), np.uint8) for _ in range(slot_count)]

    def __getitem__(self, step: int) -> BatchShape | PackedBatch:
        """Write the batch to its slot and return its shape, or return the batch if no slot can hold it."""
        batch = self.batches[step]
        if not self.slots or len(batch.buffer) > len(self.slots[0]):
            return batch
        self.slots[step % len(self.slots)][: len(batch.buffer)] = batch.buffer.numpy()
        return batch.shape

    def read_batch(self, step: int, message: BatchShape | PackedBatch) -> tuple[BatchShape, np.ndarray]:
        """Return the shape and bytes for `message`, which is `self[step]`; valid until the next step."""
        if isinstance(message, PackedBatch):
            return message.shape, message.buffer.numpy()
        return message, self.slots[step % len(self.slots)][: sum(message.compute_field_bytes())]


def _create_loader(
    source: torch.utils.data.Dataset[Any], first_step: int, worker_count: int
) -> Iterable[Any]:
    if worker_count:
        gc.collect()  # a forked worker aborts if its collector frees an inherited CUDA object
    return DataLoader(
        source,
        batch_size=None,
        sampler=count(first_step),
        num_workers=worker_count,
        prefetch_factor=PREFETCH_FACTOR if worker_count else None,
        multiprocessing_context="fork" if worker_count and USE_FORK else None,
    )
