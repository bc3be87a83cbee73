"""The order in which `WritePipeline` writes the items of several processes, which threads stand in for."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import product
from queue import Queue
from types import SimpleNamespace

import pytest

from cpseg_fast.engine.outputs.pipeline import WritePipeline

WORLD_SIZE = 3


def run_ranks(shards, killed_rank=None):
    """Return what the main process writes. `killed_rank` exits after its shard without closing."""
    queues = {pair: Queue() for pair in product(range(WORLD_SIZE), repeat=2)}
    written = []

    def run_rank(rank):
        def receive_object(source):
            if isinstance(value := queues[source, rank].get(timeout=60), RuntimeError):
                raise value
            return value

        def send_object(value, target):
            queues[rank, target].put(value)

        if rank == killed_rank:
            for value in (*shards[rank], RuntimeError("Connection closed by peer")):
                send_object(value, 0)
            return
        context = SimpleNamespace(
            world_size=WORLD_SIZE, send_object=send_object, receive_object=receive_object
        )
        with closing(WritePipeline(None if rank else written.append, 2, context)) as pipeline:
            for item in shards[rank]:
                pipeline.submit_item(partial(int, item), 1)

    with ThreadPoolExecutor(WORLD_SIZE) as executor:
        list(executor.map(run_rank, range(WORLD_SIZE)))
    return written


@pytest.mark.parametrize("item_count", [1, 3, 8, 1000])
def test_items_are_written_in_input_order(item_count):
    items = list(range(item_count))
    assert run_ranks([items[rank::WORLD_SIZE] for rank in range(WORLD_SIZE)]) == items


def test_items_of_other_ranks_are_written_after_main_rank_stops():
    assert run_ranks([[0], [1, 4, 7], [2, 5]]) == [0, 1, 2, 4, 5, 7]


def test_killed_rank_loses_only_its_remaining_items():
    assert run_ranks([[0, 3, 6], [1], [2, 5, 8]], killed_rank=1) == [0, 1, 2, 3, 5, 6, 8]
