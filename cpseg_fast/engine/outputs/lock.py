"""Mutual exclusion between commands that write the same output."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


@contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Hold the writer's lock on `path`, or raise ValueError if it is held. Readers take no lock.

    The operating system releases the lock of a killed process. The parent directories of `path` are
    created, and removed again if they are empty when the block exits.
    """
    directory = path.parent.resolve()
    created_directories = [parent for parent in (directory, *directory.parents) if not parent.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_path = directory / f".{path.name}.lock"
    try:
        lock = FileLock(lock_path).acquire(timeout=0)
    except Timeout:
        raise ValueError(
            f"another process is writing to {path.parent} and holds the lock {lock_path.name}: "
            "wait until it exits, or choose another --out"
        ) from None
    try:
        with lock:
            try:
                yield
            finally:
                # Unlinking before the release is free of races: filelock rejects an unlinked inode.
                with suppress(OSError):
                    lock_path.unlink()
    finally:
        with suppress(OSError):
            for created_directory in created_directories:
                created_directory.rmdir()
