import os
import time
from contextlib import closing

import pytest
import torch

from cpseg_fast.config import Config
from cpseg_fast.data import loader
from cpseg_fast.data.batches import Batches, PackedBatches
from cpseg_fast.data.coco import read_coco
from cpseg_fast.data.shapes import write_shapes

CONFIG = Config(scale=1, short_side=0, long_side=0, crop=16, zoom=1.5, batch_size=2)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shapes")
    write_shapes(directory, directory / "train.json", 3, side=64, radii=(10, 13))
    return read_coco(directory, directory / "train.json")


def test_forked_workers_produce_same_batches(dataset, monkeypatch):
    """A worker that received a pickled dataset would also run the user's script again."""
    monkeypatch.setattr(Batches, "__reduce_ex__", lambda *_: pytest.fail("the dataset was pickled"))
    expected = Batches(dataset, CONFIG)
    with closing(loader.stream_batches(Batches(dataset, CONFIG, worker_count=2), 5)) as stream:
        for step, batch in zip(range(5, 9), stream, strict=False):
            assert torch.equal(batch.images, expected[step].images)
            assert torch.equal(batch.polygons.points, expected[step].polygons.points)


@pytest.mark.parametrize(("worker_count", "fits_slot"), [(0, True), (2, True), (1, False)])
def test_packed_stream_survives_slot_reuse(dataset, monkeypatch, worker_count, fits_slot):
    if fits_slot:  # DataLoader calls this method to move a tensor to /dev/shm
        monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", lambda *_: os._exit(1))
    else:
        monkeypatch.setattr(loader, "SLOT_ANNOTATION_BYTES", 0)
    read_batch = loader.SharedSlots.read_batch

    def read_batch_slowly(slots, step, message):
        assert isinstance(message, loader.BatchShape) == (fits_slot and worker_count > 0)
        time.sleep(0.02)  # the workers fill every slot that they may write
        return read_batch(slots, step, message)

    monkeypatch.setattr(loader.SharedSlots, "read_batch", read_batch_slowly)
    source, expected = (
        PackedBatches(dataset, CONFIG, worker_count=worker_count),
        PackedBatches(dataset, CONFIG),
    )
    with closing(loader.stream_packed_batches(source, 3, pin_memory=False)) as stream:
        batches = [next(stream) for _ in range(12)]
    for step, batch in enumerate(batches, 3):
        assert batch.shape == expected[step].shape
        assert torch.equal(batch.buffer, expected[step].buffer)


@pytest.mark.parametrize(
    ("device", "core_count", "local_world_size", "expected"),
    [("cpu", 64, 1, 0), ("cuda", 4, 1, 3), ("cuda", 32, 8, 3), ("cuda", 2, 4, 1), ("cuda", 128, 1, 12)],
)
def test_worker_count_follows_affinity(monkeypatch, device, core_count, local_world_size, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(core_count)), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_world_size))
    monkeypatch.setenv("WORLD_SIZE", "1000")
    assert loader.select_worker_count(torch.device(device)) == expected
