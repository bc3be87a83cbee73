"""What the file readers share: size limits, orientation and alpha compositing of `[H,W,C]` arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

MAX_PIXELS = 500_000_000
MAX_DECODED_BYTES = 4 << 30
STRIP_PIXELS = 1 << 20  # large images are converted in strips of this size, which bounds the temporaries


class ImageSizeError(ValueError):
    """An image exceeds `MAX_PIXELS` or `MAX_DECODED_BYTES`."""


class ImageHeader(NamedTuple):
    """What an image file declares. Sizes are (height, width)."""

    size: tuple[int, int]  # after applying the orientation
    stored_size: tuple[int, int]
    channel_count: int  # of `decode_image`'s result
    has_unnamed_pages: bool = False  # the channels are TIFF pages, which could also be frames

    @classmethod
    def from_stored_size(cls, size: tuple[int, int], orientation: int, *fields: Any) -> "ImageHeader":
        return cls(size[::-1] if orientation > 4 else size, size, *fields)


def check_image_size(height: int, width: int, pixel_bytes: int = 1) -> None:
    """Raise ImageSizeError if an image with `pixel_bytes` in each pixel exceeds a limit."""
    if height * width > MAX_PIXELS:
        raise ImageSizeError(f"{width}x{height} is over the limit of {MAX_PIXELS:,} pixels")
    if height * width * pixel_bytes > MAX_DECODED_BYTES:
        raise ImageSizeError(
            f"{width}x{height} pixels of {pixel_bytes} bytes is over the limit of "
            f"{MAX_DECODED_BYTES >> 30} GiB"
        )


def split_rows(height: int, width: int) -> list[slice]:
    """Return the row ranges of strips of about `STRIP_PIXELS` pixels."""
    row_count = max(1, STRIP_PIXELS // max(1, width))
    return [slice(top, min(top + row_count, height)) for top in range(0, height, row_count)]


def join_strips(make_strip: Callable[[slice], np.ndarray], height: int, width: int) -> np.ndarray:
    """Return the concatenation of `make_strip(rows)` over `split_rows`, holding one strip at a time."""
    first_rows, *other_rows = split_rows(height, width)
    first = make_strip(first_rows)
    output = np.empty((height, *first.shape[1:]), first.dtype.newbyteorder("="))
    output[first_rows] = first
    for rows in other_rows:
        output[rows] = make_strip(rows)
    return output


def apply_orientation(array: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of `array` as displayed, for an EXIF `orientation` in [1, 8]."""
    array = array.swapaxes(0, 1) if orientation > 4 else array
    row_step, column_step = (-1 if orientation in cases else 1 for cases in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return array[::row_step, ::column_step]


def get_full_scale(dtype: np.dtype) -> float:
    """Return the value of white and of full opacity in a file of `dtype`."""
    return np.iinfo(dtype).max if dtype.kind in "iu" else 1


def composite_alpha(array: np.ndarray, *, is_premultiplied: bool = False) -> np.ndarray:
    """Composite `array`, whose last channel is alpha, over white. An alpha that is all zero is ignored."""
    white = get_full_scale(array.dtype)
    if array[..., -1].min() >= white or not array[..., -1].any():
        return array[..., :-1]

    def composite_strip(rows: slice) -> np.ndarray:
        alpha = array[rows, :, -1:].astype(np.float32) / white
        strip = array[rows, :, :-1] * (1 if is_premultiplied else alpha) + white * (1 - alpha)
        return (strip if array.dtype.kind == "f" else strip.round().clip(max=white)).astype(array.dtype)

    return join_strips(composite_strip, *array.shape[:2])
