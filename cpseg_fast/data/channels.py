"""Maps an image's channels to those of a run's network."""

from typing import NamedTuple

import torch
from torch import Tensor

from cpseg_fast.config import Config
from cpseg_fast.data.bit_depth import BIT_DEPTH_LEVELS, sample_pixels

MIN_OPAQUE_FRACTION = 0.25  # of the nonzero values of an alpha channel
MIN_MEAN_OPACITY = 0.4  # of the nonzero values of an alpha channel without opaque pixels
FULL_SCALE = {torch.uint8: 255, torch.uint16: 65535, torch.float32: 1}  # white in a full-range image


class ChannelSelection(NamedTuple):
    """The channels of an image that the network reads. A single channel is replicated."""

    indices: tuple[int, ...]
    opaque_value: float = 0.0  # if not 0, the fourth channel is alpha


def expects_channel_stack(config: Config | None) -> bool:
    """Return whether TIFF pages without an axis name are channels for `config`, and not frames."""
    return config is None or bool(config.channels) or config.channel_count != 3


def get_network_channel_count(selected_count: int) -> int:
    """Return the input channels of a network for `selected_count` channels. Gray and RGB share a network."""
    return 3 if selected_count == 1 else selected_count


def find_opaque_value(values: Tensor, *, allow_translucent: bool) -> float:
    """Return the value of full opacity if the fourth channel of `values [4,H,W]` is alpha, or else 0."""
    alpha = sample_pixels(values[3:])
    alpha = alpha[alpha > 0]
    if not len(alpha):
        return 0.0
    maximum, full_scale = alpha.max().item(), FULL_SCALE.get(values.dtype, 1)
    if maximum in BIT_DEPTH_LEVELS and (alpha == maximum).float().mean() >= MIN_OPAQUE_FRACTION:
        return maximum
    is_translucent = maximum <= full_scale and alpha.mean() >= MIN_MEAN_OPACITY * full_scale
    return float(full_scale) if allow_translucent and is_translucent else 0.0


def select_channels(values: Tensor, config: Config) -> ChannelSelection:
    """Return the channels of `values [C,H,W]` that `config` reads. Raises ValueError if they do not fit."""
    count, expected_count = len(values), config.channel_count
    if config.channels and not count == len(config.channels) == 1:
        if max(config.channels) >= count:
            raise ValueError(
                f"the image has {count} channel{'s' * (count > 1)}, but channels is "
                f"{' '.join(map(str, config.channels))}: choose channels from 0 to {count - 1}"
            )
        if get_network_channel_count(len(config.channels)) != expected_count:
            raise ValueError(
                f"channels selects {len(config.channels)} channels, but the model takes {expected_count}"
            )
        return ChannelSelection(tuple(config.channels))
    if expected_count in (count, get_network_channel_count(count)):
        return ChannelSelection(tuple(range(count)))
    if (count, expected_count) == (4, 3):
        if opaque_value := find_opaque_value(values, allow_translucent=True):
            return ChannelSelection((0, 1, 2), opaque_value)
        raise ValueError(
            "the image has 4 channels, the last of which is not alpha, but the model takes gray or RGB "
            "images: choose 1 or 3 channels with --channels"
        )
    expected = "gray or RGB images" if expected_count == 3 else f"{expected_count} channels"
    advice = ": choose its channels with --channels" if count > expected_count or expected_count == 3 else ""
    raise ValueError(
        f"the image has {count} channel{'s' * (count > 1)}, but the model takes {expected}{advice}"
    )
