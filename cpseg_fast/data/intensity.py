"""The intensity rule: maps an image's values to fractions of its white level. See docs/images.md."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cpseg_fast.config import Config
from cpseg_fast.data.arrays import split_rows
from cpseg_fast.data.bit_depth import (
    compute_extremes,
    compute_quantiles,
    compute_robust_maximum,
    estimate_white_level,
    is_valid,
    measure_statistics,
    sample_pixels,
)
from cpseg_fast.data.channels import FULL_SCALE, ChannelSelection, select_channels

MAX_EXTREME_RATIO = 4  # format 1 ignores extremes beyond this multiple of `compute_robust_maximum`


class PixelMapping(NamedTuple):
    """How `convert_pixels` converts one image, or any tile of it."""

    channels: ChannelSelection
    low: float  # values are clamped to [low, white]
    white: float  # maps to 1
    black: float = 0.0  # maps to 0
    fill_values: tuple[float, ...] = ()  # replace the missing values of each channel of a float image

    def is_rescaling(self, values: Tensor) -> bool:
        """Return whether converting `values` only divides them by the maximum of their dtype."""
        return (
            not values.is_floating_point()
            and (self.black, self.white) == (0, FULL_SCALE.get(values.dtype))
            and self.channels == ChannelSelection(tuple(range(len(values))))
        )


def measure_image(values: Tensor, config: Config) -> PixelMapping:
    """Return the mapping of `values [C,H,W]`. Raises ValueError if its channels do not fit `config`."""
    channels = select_channels(values, config)
    if not config.intensity_range:
        return _measure_by_dtype(values, channels)
    run_low, run_white = config.intensity_range
    if values.dtype == torch.uint8 and run_white == 255:  # the estimate is known
        return PixelMapping(channels, max(0, run_low), 255)
    samples = sample_pixels(values)[list(channels.indices)]
    white = estimate_white_level(measure_statistics(samples, values), config).item()
    fill_values = compute_fill_values(samples).tolist() if values.is_floating_point() else ()
    return PixelMapping(channels, run_low * white / run_white, white, fill_values=tuple(fill_values))


def _measure_by_dtype(values: Tensor, channels: ChannelSelection) -> PixelMapping:
    """The rule of format-1 runs: uint8 and uint16 span their dtype, and others at least [0, 1]."""
    if values.dtype in (torch.uint8, torch.uint16):
        return PixelMapping(channels, 0, FULL_SCALE[values.dtype])
    robust_maximum = compute_robust_maximum(values)
    limit = MAX_EXTREME_RATIO * robust_maximum
    minimum, maximum = compute_extremes(values).tolist()
    black = min(0, minimum) if -minimum <= limit else 0
    white = max(1, maximum if maximum <= limit else robust_maximum)
    return PixelMapping(channels, black, white, black, (0.0,) * len(channels.indices))


def compute_fill_values(samples: Tensor) -> Tensor:
    """Return `[C]`: the median of each channel of `samples`, which is usually the background."""
    return compute_quantiles(samples[:, 0], is_valid(samples[:, 0]), (0.5,))[:, 0]


def convert_pixels(values: Tensor, mapping: PixelMapping) -> Tensor:
    """Return float32 `[...,c,h,w]` for the c selected channels of `values [...,C,h,w]`, on its device."""
    indices, opaque_value = mapping.channels
    selected = values
    if indices != tuple(range(values.shape[-3])):
        selected = torch.cat([values.narrow(-3, index, 1).float() for index in indices], -3)
    pixels = selected.to(torch.float32, copy=selected is values)
    if values.is_floating_point():
        for channel, fill_value in zip(pixels.unbind(-3), mapping.fill_values, strict=True):
            channel.masked_fill_(~is_valid(channel), fill_value)
    if values.dtype != torch.uint8 or mapping.low > 0 or mapping.white < 255:
        pixels.clamp_(mapping.low, mapping.white)
    if mapping.black:
        pixels.sub_(mapping.black)
    pixels.div_(mapping.white - mapping.black)
    if opaque_value:
        alpha = (values[..., 3:, :, :].float() / opaque_value).nan_to_num_(0).clamp_(0, 1)
        pixels.mul_(alpha).add_(1 - alpha)
    return pixels


def convert_to_compact(values: Tensor, mapping: PixelMapping) -> Tensor:
    """Like `convert_pixels`, but unsigned results of integer images are integers up to `FULL_SCALE`."""
    if mapping.is_rescaling(values):
        return values
    if values.is_floating_point() or mapping.low < 0 or values.dtype.itemsize > 2:
        return convert_strips(values, lambda strip: convert_pixels(strip, mapping))
    dtype = torch.uint8 if mapping.white == 255 else torch.uint16
    return convert_strips(
        values, lambda strip: convert_pixels(strip, mapping).mul_(FULL_SCALE[dtype]).round_().to(dtype)
    )


def convert_strips(values: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `convert(values)` for a function of each row, with temporaries of the size of a strip."""
    first_rows, *other_rows = split_rows(*values.shape[1:])
    first = convert(values[:, first_rows])
    if not other_rows:
        return first
    output = first.new_empty(len(first), values.shape[1], first.shape[2])
    output[:, first_rows] = first
    for rows in other_rows:
        output[:, rows] = convert(values[:, rows])
    return output


def convert_for_export(image: Tensor, config: Config) -> Tensor:
    """Apply the rule to float32 `image [C,H,W]`, using only ops that ONNX has. Format 1 expects [0, 1]."""
    if not config.intensity_range:
        return image
    samples, (run_low, run_white) = sample_pixels(image), config.intensity_range
    white = estimate_white_level(measure_statistics(samples, image), config)
    image = image.where(is_valid(image), compute_fill_values(samples)[:, None, None])
    return (image / white).clamp(run_low / run_white, 1.0)
