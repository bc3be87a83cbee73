"""Image decoding that runs ahead of the network, with bounded memory."""

import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from cpseg_fast.config import Config
from cpseg_fast.data.images import ImageLike, decode_image

MAX_PREFETCHED_FILES = 256
MAX_PREFETCHED_PIXELS = 1 << 23  # each thread may exceed this by the image that it is decoding


class ImageFile(NamedTuple):
    path: Path
    upright: bool = True  # apply the EXIF orientation
    frame: int | None = None  # required if the file has several


type ImageSource = ImageLike | ImageFile | Callable[[], Tensor]  # a callable returns a decoded image


def load_images(
    sources: Iterable[ImageSource], thread_count: int, config: Config | None = None
) -> Generator[Tensor | Exception]:
    """Yield `decode_image` of each source in order, or the exception that it raised.

    Files and callables run in threads. Other sources are copied at once, as an iterator may reuse their
    memory.
    """
    prefetcher = _Prefetcher(thread_count)
    try:
        for source in sources:
            if isinstance(source, str | Path):
                source = ImageFile(Path(source))
            if isinstance(source, ImageFile):
                path, upright, frame = source
                source = partial(decode_image, path, upright=upright, frame=frame, config=config)
            if callable(source):
                prefetcher.submit_task(source)
                yield from prefetcher.pop_results(MAX_PREFETCHED_FILES)
            else:
                image = _try_decode(partial(decode_image, source))
                if isinstance(image, Tensor) and isinstance(source, np.ndarray | Tensor):
                    image = image.clone()
                yield from prefetcher.pop_results(0)
                yield image
        yield from prefetcher.pop_results(0)
    finally:
        prefetcher.close()


def get_pixel_count(image: Tensor | Exception) -> int:
    return image.shape[1] * image.shape[2] if isinstance(image, Tensor) else 0


def _try_decode(decode: Callable[[], Tensor]) -> Tensor | Exception:
    try:
        return decode()
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # frees a partly decoded image
        return error


class _Prefetcher:
    """A queue of files that threads decode until `MAX_PREFETCHED_PIXELS` are waiting to be consumed."""

    def __init__(self, thread_count: int) -> None:
        self.executor = ThreadPoolExecutor(thread_count, "cpseg-fast-read")
        self.pending: deque[Future[Tensor | Exception]] = deque()
        self.condition = threading.Condition()  # guards the fields below
        self.consumed_count = self.buffered_pixels = 0
        self.is_closed = False

    def submit_task(self, decode: Callable[[], Tensor]) -> None:
        index = self.consumed_count + len(self.pending)
        self.pending.append(self.executor.submit(self._decode, decode, index))

    def pop_results(self, max_pending: int) -> Generator[Tensor | Exception]:
        """Yield the oldest results until at most `max_pending` files remain in the queue."""
        while len(self.pending) > max_pending:
            image = self.pending.popleft().result()
            with self.condition:
                self.consumed_count += 1
                self.buffered_pixels -= get_pixel_count(image)
                self.condition.notify_all()
            yield image

    def close(self) -> None:
        self.executor.shutdown(wait=False, cancel_futures=True)
        with self.condition:
            self.is_closed = True
            self.condition.notify_all()
        # After Ctrl-C, a read that hangs must not delay the writing of the results.
        self.executor.shutdown(wait=not isinstance(sys.exception(), KeyboardInterrupt))

    def _decode(self, decode: Callable[[], Tensor], index: int) -> Tensor | Exception:
        with self.condition:
            # The file that the consumer needs next never waits, which rules out a deadlock.
            self.condition.wait_for(
                lambda: (
                    self.is_closed
                    or index == self.consumed_count
                    or self.buffered_pixels < MAX_PREFETCHED_PIXELS
                )
            )
        image = _try_decode(decode)
        with self.condition:
            self.buffered_pixels += get_pixel_count(image)
        return image
