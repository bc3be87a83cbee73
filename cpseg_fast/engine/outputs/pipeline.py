"""The threads that encode and write outputs while the network runs, in one process or in several."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from cpseg_fast.engine.outputs.interrupts import ignore_interrupts
from cpseg_fast.engine.training.distributed import DistributedContext

MAX_QUEUED_ITEMS = 256
MAX_QUEUED_PIXELS = 1 << 23  # beyond this, one item stays queued
MAX_OVERLAPPED_PIXELS = 1 << 25  # a larger item is completed before `submit_item` returns


class WritePipeline[T]:
    """Encodes items in `thread_count` threads, and passes them to `write` in one thread of the main process.

    Item i of rank r is written at position `i * world_size + r`, which restores the order of a list that was
    sharded as `items[rank::world_size]`. Other processes have no `write`, and need no access to the files.
    """

    def __init__(
        self, write: Callable[[T], None] | None, thread_count: int, context: DistributedContext
    ) -> None:
        self._write, self._context = write, context
        self._encoders = ThreadPoolExecutor(thread_count, "cpseg-fast-encode")
        self._writer = ThreadPoolExecutor(1, "cpseg-fast-write")
        self._pending: deque[tuple[Future[None], int]] = deque()
        self._queued_pixels = 0
        self._active_ranks = list(range(1, context.world_size))

    def submit_item(self, encode: Callable[[], T], pixel_count: int) -> None:
        """Queue `encode`, whose memory is proportional to `pixel_count`. Blocks while the queue is full."""
        self._pending.append((self._writer.submit(self._forward, self._encoders.submit(encode)), pixel_count))
        self._queued_pixels += pixel_count
        if pixel_count > MAX_OVERLAPPED_PIXELS:
            self.wait_for_all()
        while len(self._pending) > (1 if self._queued_pixels > MAX_QUEUED_PIXELS else MAX_QUEUED_ITEMS):
            self._wait_for_oldest()

    def wait_for_all(self) -> None:
        """Wait for this process's items, and raise the first exception."""
        while self._pending:
            self._wait_for_oldest()

    def close(self) -> None:
        """Write the items that all processes have submitted, also after Ctrl-C."""
        with ignore_interrupts():
            self._writer.shutdown()
            self._encoders.shutdown()
            if self._write:
                while self._active_ranks:
                    self._receive_items(self._write)
            else:
                with suppress(RuntimeError):  # the main process has exited, and reports why
                    self._context.send_object(None, 0)
                    self._context.receive_object(0)  # exiting earlier could discard data in transit

    def _wait_for_oldest(self) -> None:
        future, pixel_count = self._pending.popleft()
        self._queued_pixels -= pixel_count
        future.result()

    def _forward(self, encoded: Future[T]) -> None:
        if self._write:
            self._write(encoded.result())
            self._receive_items(self._write)
        else:
            self._context.send_object(encoded.result(), 0)

    def _receive_items(self, write: Callable[[T], None]) -> None:
        """Write one item of each process that has not finished."""
        for rank in self._active_ranks.copy():
            item = None
            with suppress(RuntimeError):  # the process was killed, so its remaining items are missing
                if (item := self._context.receive_object(rank)) is None:
                    self._context.send_object(None, rank)
            if item is None:
                self._active_ranks.remove(rank)
            else:
                write(item)
