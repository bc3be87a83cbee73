"""Grouping of decoded images into batches of equal size, and their conversion to the network's input."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from cpseg_fast import _native
from cpseg_fast._dispatch.transfer import copy_to_device
from cpseg_fast.config import Config
from cpseg_fast.data.arrays import MAX_PIXELS
from cpseg_fast.data.images import compute_input_size, convert_and_resize, resize_image
from cpseg_fast.data.intensity import PixelMapping, convert_pixels, measure_image
from cpseg_fast.engine.inference.loading import get_pixel_count
from cpseg_fast.models import ResizeInfo

# The limits of an automatic batch. Its pixels are counted before or after resizing, whichever gives more.
MAX_BATCH_PIXELS = 1 << 22
MAX_BATCH_SIZE = 256
MAX_RESIZED_PIXELS = 16 * MAX_PIXELS
MAX_NATIVE_CHANNELS = 4  # of `resize_and_normalize`


def get_resize_info(image: Tensor, config: Config) -> ResizeInfo:
    """Return the sizes of a [C,H,W] `image`. Raises ValueError if resizing exceeds the limit."""
    size = image.shape[1], image.shape[2]
    height, width = compute_input_size(size, config)
    if height * width > MAX_RESIZED_PIXELS:
        raise ValueError(
            f"resized image size {height}x{width} exceeds the limit of {MAX_RESIZED_PIXELS:,} pixels; "
            "choose a smaller --scale"
        )
    return ResizeInfo(size, (height, width))


def split_into_chunks(
    images: Iterable[Tensor | Exception],
    config: Config,
    batch_size: int | None,
    max_pixels: int | None = None,
    max_count: int | None = None,
) -> Iterator[list[Tensor | Exception]]:
    """Yield runs of `batch_size` images, or by default up to `max_count` that fit in `max_pixels`."""
    max_count = batch_size or max_count or MAX_BATCH_SIZE
    pixel_limit = math.inf if batch_size else max_pixels or MAX_BATCH_PIXELS
    chunk: list[Tensor | Exception] = []
    chunk_pixels = 0
    for image in images:
        pixel_count = get_pixel_count(image)
        if isinstance(image, Tensor):
            pixel_count = max(
                pixel_count, math.prod(compute_input_size((image.shape[1], image.shape[2]), config))
            )
        if chunk and chunk_pixels + pixel_count > pixel_limit:
            yield chunk
            chunk, chunk_pixels = [], 0
        chunk.append(image)
        chunk_pixels += pixel_count
        if len(chunk) == max_count or chunk_pixels >= pixel_limit:
            yield chunk
            chunk, chunk_pixels = [], 0
    if chunk:
        yield chunk


def group_stackable(chunk: Sequence[Tensor | Exception]) -> list[dict[int, Tensor]]:
    """Return the images of `chunk` by index, grouped by shape, dtype and device.

    Padding images to one size would change their predictions, so different sizes never share a batch.
    """
    groups: dict[object, dict[int, Tensor]] = defaultdict(dict)
    for index, image in enumerate(chunk):
        if isinstance(image, Tensor):
            groups[image.shape, image.dtype, image.device][index] = image
    return list(groups.values())


def build_network_input(
    images: Sequence[Tensor],
    input_size: tuple[int, int],
    config: Config,
    device: torch.device,
    mappings: Sequence[PixelMapping] | None = None,
) -> Tensor:
    """Return normalized `[B,channel_count,h,w]` from stackable results of `decode_image`, with one upload.

    `mappings` default to `measure_image` of each image. Tiles need the mapping of their whole image.
    """
    mappings = mappings or [measure_image(image, config) for image in images]
    is_large = get_pixel_count(images[0]) > max(MAX_BATCH_PIXELS, math.prod(input_size))
    if images[0].is_cpu and device.type == "cpu" and config.channel_count <= MAX_NATIVE_CHANNELS:
        output = torch.empty(len(images), *input_size, config.channel_count, dtype=torch.float32)
        for image, mapping, destination in zip(images, mappings, output, strict=True):
            _write_network_input(image, mapping, config, destination, is_large=is_large)
        return output.permute(0, 3, 1, 2)
    if images[0].is_cpu and is_large:
        pairs = zip(images, mappings, strict=True)
        pixels = _upload(torch.stack([convert_and_resize(*pair, input_size) for pair in pairs]), device)
    else:
        values = _upload(_stack_images(images), device)
        if len(set(mappings)) == 1:
            pixels = convert_pixels(values, mappings[0])
        else:
            pixels = torch.stack([convert_pixels(*pair) for pair in zip(values, mappings, strict=True)])
        if pixels.shape[2:] != input_size:
            pixels = resize_image(pixels.flatten(0, 1), input_size).unflatten(0, (len(images), -1))
    mean, std = _get_pixel_statistics(tuple(config.pixel_mean), tuple(config.pixel_std), device)
    return (pixels - mean).div_(std).contiguous(memory_format=torch.channels_last)


def _write_network_input(
    image: Tensor, mapping: PixelMapping, config: Config, output: Tensor, *, is_large: bool
) -> None:
    """Convert, resize and normalize one CPU image into `output` [h,w,C]. 8-bit values are read in place."""
    if image.dtype == torch.uint8 and mapping.low <= 0 and mapping.is_rescaling(image):
        white = mapping.white
    elif is_large:
        image, white = convert_and_resize(image, mapping, (output.shape[0], output.shape[1])), 1.0
    else:
        image, white = convert_pixels(image, mapping), 1.0
    source = image.permute(1, 2, 0)
    assert source.shape[2] in (1, output.shape[2])
    mean, std = (np.broadcast_to(values, output.shape[2]) for values in (config.pixel_mean, config.pixel_std))
    gain, bias = (1 / (white * std)).astype(np.float32), (-mean / std).astype(np.float32)
    source = source if source[0].is_contiguous() else source.contiguous()
    _native.cpu.resize_and_normalize(source, gain, bias, output)


def _stack_images(images: Sequence[Tensor]) -> Tensor:
    if len(images) == 1:
        return images[0][None]
    if images[0].stride(0) == 1:  # interleaved channels stay interleaved, which avoids a transposition
        return torch.stack([image.permute(1, 2, 0) for image in images]).permute(0, 3, 1, 2)
    return torch.stack(list(images))


def _upload(values: Tensor, device: torch.device) -> Tensor:
    return copy_to_device(values, device) if values.is_cpu and device.type != "cpu" else values.to(device)


@lru_cache
def _get_pixel_statistics(mean: tuple[float, ...], std: tuple[float, ...], device: torch.device) -> Tensor:
    return _upload(torch.tensor([mean, std], dtype=torch.float32)[..., None, None], device)
