"""Reads every format except TIFF, through Pillow."""

import io
import os
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from cpseg_fast.data.arrays import (
    ImageHeader,
    ImageSizeError,
    apply_orientation,
    check_image_size,
    composite_alpha,
    join_strips,
)
from cpseg_fast.data.formats import get_image_formats
from cpseg_fast.data.frames import check_frame, reuse_reader
from cpseg_fast.data.metadata import read_orientation, strip_metadata

MAX_RETRY_BYTES = 1 << 30  # of a file that is read into memory to strip its metadata
# The further frames of other formats are previews, layers or gain maps.
ANIMATED_FORMATS = ("AVIF", "GIF", "PNG", "WEBP")
END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
TAIL_BYTES = 1 << 16
DEEP_PNG_MODES = ("LA;16B", "RGB;16B", "RGBA;16B")


def read_bitmap[T](path: Path, read: Callable[[Image.Image], T]) -> T:
    """Return `read` of the opened file. After an error, the file is read again without its metadata."""
    try:
        with path.open("rb") as file:
            return read(_open_image(file))
    except (MemoryError, ImageSizeError):
        raise
    except Exception:  # Pillow's parsers raise arbitrary exception types on malformed files
        with suppress(Exception):
            if path.stat().st_size <= MAX_RETRY_BYTES:
                return read(_open_image(io.BytesIO(strip_metadata(path.read_bytes()))))
        raise


def _open_image(file: IO[bytes]) -> Image.Image:
    """Like `Image.open`, whose lower size limit is a global setting that belongs to the user's program."""
    prefix = file.read(16)
    for name in get_image_formats():
        factory, accepts_prefix = Image.OPEN[name]
        with suppress(SyntaxError, IndexError, TypeError, struct.error):  # the file has another format
            is_accepted = accepts_prefix is None or accepts_prefix(prefix)
            if is_accepted and not isinstance(is_accepted, str):  # a string names a missing codec
                file.seek(0)
                image = factory(file, "")
                check_image_size(image.height, image.width)
                return image
    raise ValueError("cannot identify the image format")


def count_bitmap_frames(image: Image.Image) -> int:
    return getattr(image, "n_frames", 1) if image.format in ANIMATED_FORMATS else 1


def read_bitmap_header(image: Image.Image, *, decode: bool) -> ImageHeader:
    """Return the header. The pixels are also decoded with `decode`, or if the file may be truncated."""
    check_frame(None, count_bitmap_frames(image))
    size, channel_count = (image.height, image.width), 3 if _select_mode(image).startswith("RGB") else 1
    if decode or not _is_header_sufficient(image):
        image.draft(None, (1, 1))  # a JPEG then decodes at 1/8 scale
        image.load()
    return ImageHeader.from_stored_size(size, read_orientation(image), channel_count)


def _is_header_sufficient(image: Image.Image) -> bool:
    """Return whether the file has its end marker, and no EXIF data after its pixels."""
    if image.format not in END_MARKERS:
        return True
    file: IO[bytes] = image.fp  # type: ignore[attr-defined]
    file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
    tail = file.read()
    has_metadata = image.format == "PNG" and any(key in tail for key in (b"eXIf", b"type exif", b"adobe.xmp"))
    return tail.endswith(END_MARKERS[image.format]) and not has_metadata


def _select_mode(image: Image.Image) -> str:
    if image.mode.startswith(("I", "F")):  # converting these modes would clip them to 8 bits
        return image.mode
    return "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"


def decode_bitmap_file(path: Path, *, upright: bool, frame: int | None, raw: bool) -> np.ndarray:
    """Return `decode_bitmap` of one frame of a file."""

    def decode_frame(image: Image.Image) -> np.ndarray:
        index = check_frame(frame, count_bitmap_frames(image))
        if image.format in ANIMATED_FORMATS:
            image.seek(index)
        return decode_bitmap(image, upright=upright, raw=raw)

    if not frame:
        return read_bitmap(path, decode_frame)
    with reuse_reader(_open_animation, path) as animation:
        return decode_frame(animation)


def _open_animation(path: Path) -> Image.Image:
    return _open_image(io.BytesIO(strip_metadata(path.read_bytes())))


def decode_bitmap(image: Image.Image, *, upright: bool, raw: bool = False) -> np.ndarray:
    """Return `[H,W,C]` of the current frame: gray or RGB, or with `raw` the stored samples."""
    array = _decode_16_bit_color(image)
    if array is None:
        image.load()
        mode = image.mode if raw else _select_mode(image)

        def convert_strip(rows: slice) -> np.ndarray:
            is_whole = rows == slice(0, image.height)
            strip = image if is_whole else image.crop((0, rows.start, image.width, rows.stop))
            return np.atleast_3d(strip if strip.mode == mode else strip.convert(mode))

        array = join_strips(convert_strip, image.height, image.width)
    if array.shape[2] in (2, 4) and not raw:
        array = composite_alpha(array)
    return apply_orientation(array, read_orientation(image)) if upright else array


def _decode_16_bit_color(image: Image.Image) -> np.ndarray | None:
    """Decode a PNG file whose samples Pillow would truncate to 8 bits. Return None for other images."""
    tiles = getattr(image, "tile", None)
    if image.format != "PNG" or image.tell() or not tiles or tiles[0].args not in DEEP_PNG_MODES:
        return None
    import imagecodecs

    file: IO[bytes] = image.fp  # type: ignore[attr-defined]
    file.seek(0)
    array = imagecodecs.png_decode(file.read())
    image.load()  # reads the EXIF data that follows the pixels
    return array
