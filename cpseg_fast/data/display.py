"""Converts an image of any dtype and channel count to 8-bit RGB for overlays."""

import colorsys
from collections.abc import Sequence

import torch
from torch import Tensor

from cpseg_fast.data.bit_depth import compute_quantiles, is_valid, sample_pixels
from cpseg_fast.data.channels import ChannelSelection, find_opaque_value
from cpseg_fast.data.intensity import PixelMapping, convert_pixels, convert_strips

DISPLAY_QUANTILES = (0.001, 0.999)  # of each channel, shown as black and as its full color
MIN_CHANNEL_SPAN = 1 / 64  # as a fraction of the brightest channel; limits the gain of an empty channel


def convert_to_display(values: Tensor, channels: Sequence[int] = ()) -> Tensor:
    """Return uint8 `[3,H,W]` on the CPU for `channels` of `values [C,H,W]`; by default for all of them.

    Gray and RGB images are brightened until their maximum is white. Other channel counts give a composite,
    in which each channel has a hue and its own contrast.
    """
    selection = ChannelSelection(tuple(i for i in channels if i < len(values)) or tuple(range(len(values))))
    if not channels and len(values) == 4 and (opaque := find_opaque_value(values, allow_translucent=True)):
        selection = ChannelSelection((0, 1, 2), opaque)
    count = len(selection.indices)
    if values.dtype == torch.uint8 and count in (1, 3):
        mapping = PixelMapping(selection, 0, max(1, int(values.amax())))
        if mapping.is_rescaling(values):
            return values.cpu().expand(3, -1, -1)
        matrix, offsets = torch.eye(count), torch.zeros(count)
    else:
        mapping, matrix, offsets = _measure_contrast(values, selection)

    def convert_strip(strip: Tensor) -> Tensor:
        pixels = convert_pixels(strip.cpu(), mapping).sub_(offsets[:, None, None]).clamp_(min=0)
        return torch.tensordot(matrix, pixels, 1).clamp_(max=1).mul_(255).round_().byte()

    return convert_strips(values, convert_strip).expand(3, -1, -1)


def _measure_contrast(values: Tensor, selection: ChannelSelection) -> tuple[PixelMapping, Tensor, Tensor]:
    """Return a mapping to [0, 1], and the matrix and offsets that turn its result into colors."""
    samples, count = sample_pixels(values)[list(selection.indices)], len(selection.indices)
    samples = samples.amin(1)  # removes hot pixels
    lows, highs = compute_quantiles(samples, is_valid(samples), DISPLAY_QUANTILES).unbind(1)
    black, white = min(0.0, lows.min().item()), highs.max().item()
    white = white if white > black else black + 1
    mapping = PixelMapping(selection, black, white, black, (black,) * count)
    if count in (1, 3):
        return mapping, torch.eye(count), torch.zeros(count)
    colors = torch.tensor([colorsys.hsv_to_rgb((1 / 3 + i / count) % 1, 1, 1) for i in range(count)]).T
    spans = ((highs - lows) / (white - black)).clamp(min=MIN_CHANNEL_SPAN)
    matrix = colors / colors.sum(1, keepdim=True).clamp(min=1) / spans
    return mapping, matrix, (lows - black) / (white - black)
