"""Image decoding, resizing and normalization."""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, reduce
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from cpseg_fast.config import Config
from cpseg_fast.data.arrays import ImageHeader, check_image_size
from cpseg_fast.data.bitmaps import (
    count_bitmap_frames,
    decode_bitmap,
    decode_bitmap_file,
    read_bitmap,
    read_bitmap_header,
)
from cpseg_fast.data.channels import expects_channel_stack
from cpseg_fast.data.formats import is_tiff_file
from cpseg_fast.data.intensity import PixelMapping, convert_pixels, convert_strips

MIN_HYPERSPECTRAL_SIDE = 32  # an image with a shorter side and more channels than that has its axes swapped

type ImageLike = str | Path | Image.Image | np.ndarray | Tensor


@contextmanager
def _name_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # the parsers raise arbitrary exception types on malformed files
        raise ValueError(f"cannot read the image {path}: {error}") from error


def read_header(path: Path, *, decode: bool = False) -> ImageHeader:
    """Return the size and channel count of a file with one frame. With `decode`, also check its pixels.

    Raises ValueError, with `path`, if the file is malformed, truncated or too large, or has several frames.
    """
    with _name_errors(path):
        if not is_tiff_file(path):
            return read_bitmap(path, partial(read_bitmap_header, decode=decode))
        from cpseg_fast.data.tiff import read_tiff_header  # only TIFF files pay for importing tifffile

        if decode:
            _decode_file(path, upright=False)
        return read_tiff_header(path)


def count_frames(path: Path, config: Config) -> int:
    """Return the number of frames and slices in a file, or 1 if it is unreadable, which decoding reports."""
    with suppress(ValueError), _name_errors(path):
        if not is_tiff_file(path):
            return read_bitmap(path, count_bitmap_frames)
        from cpseg_fast.data.tiff import count_tiff_frames

        return count_tiff_frames(path, expects_channel_stack(config))
    return 1


def _decode_file(
    path: Path, *, upright: bool, frame: int | None = None, config: Config | None = None, raw: bool = False
) -> np.ndarray:
    if is_tiff_file(path):
        from cpseg_fast.data.tiff import decode_tiff

        is_stack = expects_channel_stack(config)
        try:
            return decode_tiff(path, upright=upright, frame=frame, pages_are_channels=is_stack, raw=raw)
        except NotImplementedError:  # libtiff, in Pillow, decodes subsampled YCbCr
            if frame is not None:
                raise
    return decode_bitmap_file(path, upright=upright, frame=frame, raw=raw)


def read_label_image(path: Path, *, upright: bool = True) -> np.ndarray:
    """Return the stored samples of a file, such as palette indices: `[H,W]`, or `[H,W,C]` if C > 1."""
    with _name_errors(path):
        array = _decode_file(path, upright=upright, raw=True)
    array = array.astype(np.uint8) if array.dtype == bool else array
    return array[..., 0] if array.shape[2] == 1 else array


def decode_image(
    source: ImageLike, *, upright: bool = True, frame: int | None = None, config: Config | None = None
) -> Tensor:
    """Return `[C,H,W]` in the source's dtype and units. It may share memory with an array or a tensor.

    Args:
        source: A file, a PIL image, an `[H,W]` or `[H,W,C]` array, or an `[H,W]` or `[C,H,W]` tensor.
        upright: Apply the EXIF orientation.
        frame: The frame or slice to read, if the file has several.
        config: The run that will read the image. Without it, TIFF pages that have no axis name are channels.

    Raises:
        TypeError: `source` has another type.
        ValueError: The file cannot be decoded, or the shape is not that of an image or is too large.
    """
    if isinstance(source, str | Path):
        with _name_errors(Path(source)):
            array = _decode_file(Path(source), upright=upright, frame=frame, config=config)
            return _convert_array(array).permute(2, 0, 1)
    if isinstance(source, Image.Image):
        check_image_size(source.height, source.width)
        source = decode_bitmap(source, upright=upright)
    if not isinstance(source, np.ndarray | Tensor):
        raise TypeError(
            f"image must be a path, a PIL image, an array or a tensor, not {type(source).__name__}"
        )
    _check_shape(tuple(source.shape), is_array=isinstance(source, np.ndarray))
    if isinstance(source, np.ndarray):
        return _convert_array(np.atleast_3d(source)).permute(2, 0, 1)
    if source.is_complex():
        raise ValueError(f"image must be real, not {source.dtype}")
    values = source.detach()[None] if source.ndim == 2 else source.detach()
    return values.byte() * 255 if values.dtype == torch.bool else values


def _check_shape(shape: tuple[int, ...], *, is_array: bool) -> None:
    if len(shape) in (2, 3) and all(shape):
        count, height, width = (
            (1, *shape) if len(shape) == 2 else (shape[2], *shape[:2]) if is_array else shape
        )
        if count <= 4 or min(height, width) >= min(count, MIN_HYPERSPECTRAL_SIDE):
            check_image_size(height, width)
            return
    raise ValueError(
        "image must be an [H,W] or [H,W,C] array or an [H,W] or [C,H,W] tensor, "
        f"not {'an array' if is_array else 'a tensor'} of shape {list(shape)}"
    )


def _convert_array(array: np.ndarray) -> Tensor:
    """Return `array` as a tensor, copying it only if PyTorch cannot share its memory."""
    if array.dtype.kind not in "biuf":
        raise ValueError(f"image must be real, not {array.dtype}")
    if array.dtype == bool:
        array = array.astype(np.uint8) * np.uint8(255)
    has_valid_strides = all(stride >= 0 and not stride % array.itemsize for stride in array.strides)
    if not (array.dtype.isnative and array.flags.writeable and has_valid_strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array.view(array.dtype.str))  # uint64 has an alias that PyTorch rejects


def resize_image(pixels: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize `[C,H,W]` to `size` with antialiased bilinear interpolation, keeping the dtype."""
    if not torch.compiler.is_exporting() and pixels.shape[1:] == size:
        return pixels
    if pixels.dtype == torch.uint16:  # interpolate has no uint16 kernel
        return resize_image(pixels.float(), size).round_().to(torch.uint16)
    # Antialiasing does not change an enlarged float image, and takes longer.
    is_enlarged = not torch.compiler.is_exporting() and all(map(operator.ge, size, pixels.shape[1:]))
    antialias = not (is_enlarged and pixels.is_floating_point())
    return F.interpolate(pixels[None], size, mode="bilinear", antialias=antialias)[0]


def convert_and_resize(values: Tensor, mapping: PixelMapping, size: tuple[int, int]) -> Tensor:
    """Return `resize_image` of `convert_pixels`, without a float copy of `values` at its full width."""

    def convert_strip(strip: Tensor) -> Tensor:
        return resize_image(convert_pixels(strip, mapping), (strip.shape[1], size[1]))

    return resize_image(convert_strips(values, convert_strip), size)


def compute_input_size(size: tuple[int, int], config: Config) -> tuple[int, int]:
    """Return the network's input size for an image of `size`. Integer arithmetic makes exports agree."""
    minimum: Callable[[Any, Any], Any] = torch.sym_min if torch.compiler.is_exporting() else min
    ratios = [
        (math.ceil(config.scale * 1024), 1024),
        (config.short_side, minimum(*size)),
        (config.long_side, torch.sym_max(*size) if config.long_side else 1),
    ]
    ratios = [(numerator, denominator) for numerator, denominator in ratios if numerator]
    height, width = (
        reduce(
            minimum,
            [(side * numerator + denominator - 1) // denominator for numerator, denominator in ratios],
        )
        for side in size
    )
    return cast(int, height), cast(int, width)


def normalize_image(pixels: Tensor, config: Config) -> Tensor:
    """Subtract `config.pixel_mean` from `pixels [C,H,W]` and divide by `config.pixel_std`."""
    mean, std = pixels.new_tensor([config.pixel_mean, config.pixel_std])[..., None, None]
    return (pixels - mean) / std
