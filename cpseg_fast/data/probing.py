"""Checks a dataset's image files and reads their sizes, with a bounded amount of decoding."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from tqdm import tqdm

from cpseg_fast.data.images import read_header
from cpseg_fast.data.messages import format_truncated_list

MAX_DECODED_BYTES = 8 << 20  # if the files total more, only inspection decodes them

# What a dataset is read for, which determines the checks that are worth their time.
type Purpose = Literal["training", "scoring", "inspection"]
type Size = tuple[int, int]  # (height, width)


class ImageRecord(NamedTuple):
    path: str
    size: Size  # that the annotations refer to
    upright: bool = True  # the annotations refer to the image after EXIF rotation
    channel_count: int = 0  # 0 if the file has not been opened


def should_decode(paths: Sequence[str | Path], purpose: Purpose) -> bool:
    """Return whether `check_image` should decode these files, rather than read their headers."""
    if purpose == "inspection":
        return True
    return all(total <= MAX_DECODED_BYTES for total in accumulate(map(_get_file_size, paths)))


def check_image(path: str | Path, declared_sizes: dict[str, Size], *, decode: bool) -> ImageRecord:
    """Raise ValueError unless the image is readable and has each of `declared_sizes`, keyed by their source.

    A declared size may be that of the stored image, before EXIF rotation.
    """
    header = read_header(Path(path), decode=decode)
    displayed, stored = header.size, header.stored_size
    size = None
    for source, declared_size in declared_sizes.items():
        if declared_size not in ([size] if size else [displayed, stored]):
            height, width = size or displayed
            raise ValueError(
                f"the image {path} has size {width}x{height}, "
                f"but {source} says {declared_size[1]}x{declared_size[0]}"
            )
        size = declared_size
    return ImageRecord(str(path), size or displayed, size in (None, displayed), header.channel_count)


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T], description: str) -> list[R | str]:
    """Return `function` of each item, or the message of the ValueError or OSError that it raised."""

    def try_call(item: T) -> R | str:
        try:
            return function(item)
        except (ValueError, OSError) as error:
            return str(error)

    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        return list(tqdm(pool.map(try_call, items), description, len(items), leave=False, delay=2))
    finally:
        pool.shutdown(cancel_futures=True)


def raise_errors[R](results: Sequence[R | str], noun: str) -> list[R]:
    """Raise one ValueError for all the messages in `results`. Return `results` if there is none."""
    if errors := [result for result in results if isinstance(result, str)]:
        raise ValueError(
            f"{len(errors):,} of {len(results):,} {noun} cannot be used:\n  "
            + format_truncated_list(errors, "\n  ")
        )
    return [result for result in results if not isinstance(result, str)]


def _get_file_size(path: str | Path) -> int:
    with suppress(OSError):  # `check_image` reports it
        return Path(path).stat().st_size
    return 0
