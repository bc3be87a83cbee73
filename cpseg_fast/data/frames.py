"""Access to the frames of a time series, a stack of slices or an animation."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

_cache_lock = threading.Lock()


def check_frame(frame: int | None, frame_count: int) -> int:
    """Return the index of the frame to read. Only a file with one frame needs no `frame`."""
    if frame is None and frame_count > 1:
        raise ValueError(
            f"it has {frame_count} frames or slices, but one image is expected: pass one frame as an array "
            "or a file, or use the predict command, which predicts each frame"
        )
    if not 0 <= (frame or 0) < frame_count:
        raise ValueError(f"frame must be in [0, {frame_count}), got {frame}")
    return frame or 0


@contextmanager
def reuse_reader[T](open_reader: Callable[..., T], path: Path, *arguments: Hashable) -> Iterator[T]:
    """Lock and yield `open_reader(path, *arguments)`, which is cached for the last unmodified file.

    Parsing a file from its start for each frame would take time quadratic in the frame count.
    """
    status = path.stat()
    with _cache_lock:
        yield _get_reader(open_reader, (status.st_ino, status.st_size, status.st_mtime_ns), path, *arguments)


@lru_cache(maxsize=1)
def _get_reader(open_reader: Callable[..., Any], _file_version: Hashable, *arguments: Hashable) -> Any:
    return open_reader(*arguments)
