"""Layers that the models share."""

import math

import torch
from torch import Tensor, nn

from cpseg_fast.config import Config
from cpseg_fast.models.folding import ConvBlock, apply_conv_block, upsample_nearest


def _make_norm(kind: str, channels: int) -> nn.Module:
    groups = max(1, math.gcd(64, channels) // 2)  # at most 32, of at least two channels
    return nn.BatchNorm2d(channels) if kind == "batch" else nn.GroupNorm(groups, channels)


def make_conv_block(in_channels: int, out_channels: int, norm: str, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, 3, stride=stride, padding=1, bias=False)
    return ConvBlock(conv, _make_norm(norm, out_channels), nn.ReLU(inplace=True))


def shuffle_pixels(x: Tensor, factor: int) -> Tensor:
    """Return `F.pixel_shuffle(x, factor)`, whose own CPU kernels are slower than this copy."""
    return x.unflatten(1, (-1, factor, factor)).permute(0, 1, 4, 2, 5, 3).flatten(4, 5).flatten(2, 3)


def make_output_layer(in_channels: int, out_channels: int, bias: float = 0.0) -> nn.Linear:
    layer = nn.Linear(in_channels, out_channels)
    nn.init.normal_(layer.weight, std=0.01)
    nn.init.constant_(layer.bias, bias)
    return layer


class Tower(nn.Module):
    """Convolutions that all levels share. Each level has separate norms, as its statistics differ."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, depth = config.width, range(config.tower_depth)
        self.convs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in depth)
        self.norms = nn.ModuleList(_make_norm(config.norm, width) for _ in config.strides for _ in depth)

    def forward(self, levels: list[Tensor]) -> Tensor:
        """Return [B,L,width], in the order of `cpseg_fast.locations`."""
        norms, level_features = iter(self.norms), []
        for x in levels:
            for conv in self.convs:
                x = apply_conv_block(conv, next(norms), x)
            level_features.append(x.permute(0, 2, 3, 1).flatten(1, 2))
        return torch.cat(level_features, 1) if len(level_features) > 1 else level_features[0]


class MapBranch(nn.Module):
    """Maps of the whole image, from the finest levels: semantic logits, mask features or heatmaps."""

    def __init__(self, config: Config, *channels: int) -> None:
        super().__init__()
        self.strides = self.get_input_strides(config)
        self.concat = config.map_merge == "concat"
        self.upscale_factor = config.strides[0] // config.map_stride
        width = config.map_width
        widths = [width * (len(self.strides) if self.concat else 1)] + [width] * config.map_depth
        self.inputs = nn.ModuleList(make_conv_block(config.width, width, config.norm) for _ in self.strides)
        self.convs = nn.Sequential(
            *(make_conv_block(in_channels, width, config.norm) for in_channels in widths[:-1])
        )
        self.output_splits = [count * self.upscale_factor**2 for count in channels]
        self.output = nn.Conv2d(widths[-1], sum(self.output_splits), 1)

    @staticmethod
    def get_input_strides(config: Config) -> list[int]:
        return [config.strides[0] << i for i in range(config.map_levels)]

    def forward(self, levels: dict[int, Tensor]) -> list[Tensor]:
        """Return [B,C,h,w] at `map_stride` for each C of `channels`. Maps may extend past the image."""
        assert self.output.bias is not None
        finest, *coarser = (
            conv(levels[stride]) for conv, stride in zip(self.inputs, self.strides, strict=True)
        )
        coarser = [upsample_nearest(x, 2 << i, finest) for i, x in enumerate(coarser)]
        x = self.convs(torch.cat([finest, *coarser], 1) if self.concat else sum(coarser, finest))
        # One matrix product per map gives contiguous maps. Splitting one channels-last result is much slower.
        matrix = self.output.weight.movedim(1, 3).flatten(1)  # its gradient gets the strides that DDP expects
        weights = matrix.expand(x.shape[0], -1, -1).split(self.output_splits, 1)
        maps = [
            torch.baddbmm(bias[:, None], weight, x.flatten(2)).unflatten(2, x.shape[2:])
            for weight, bias in zip(weights, self.output.bias.split(self.output_splits), strict=True)
        ]
        return maps if self.upscale_factor == 1 else [shuffle_pixels(x, self.upscale_factor) for x in maps]
