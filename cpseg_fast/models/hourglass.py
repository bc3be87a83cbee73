"""Hourglass-104 (Newell et al., 2016), in the form that CornerNet and ExtremeNet use."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from cpseg_fast.models.layers import make_conv_block, upsample_nearest

WIDTHS = (256, 256, 384, 384, 384, 512)  # at strides 4 to 128
STACK_COUNT = 2


def _make_conv_norm(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.convs = nn.Sequential(
            make_conv_block(in_channels, out_channels, "batch", stride),
            _make_conv_norm(out_channels, out_channels, 3),
        )
        self.skip = (
            nn.Identity()
            if (in_channels, stride) == (out_channels, 1)
            else _make_conv_norm(in_channels, out_channels, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.convs(x) + self.skip(x))


class Hourglass(nn.Module):
    """A skip branch (`across`) plus a smaller hourglass at half the resolution (`below`)."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        outer, inner = widths[:2]
        self.across = nn.Sequential(ResidualBlock(outer, outer), ResidualBlock(outer, outer))
        self.below = nn.Sequential(
            ResidualBlock(outer, inner, stride=2),
            ResidualBlock(inner, inner),
            *(
                [Hourglass(widths[1:])]
                if len(widths) > 2
                else [ResidualBlock(inner, inner) for _ in range(4)]
            ),
            ResidualBlock(inner, inner),
            ResidualBlock(inner, outer),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.across(x) + upsample_nearest(self.below(x), 2, x)


class StackedHourglass(nn.Module):
    """Outputs one [B,width,ceil(H/4),ceil(W/4)] map per hourglass. Each refines its predecessor."""

    def __init__(self, width: int, widths: Sequence[int] = WIDTHS, channel_count: int = 3) -> None:
        super().__init__()
        outer = widths[0]
        self.stem = nn.Sequential(
            _make_conv_norm(channel_count, outer // 2, 7, 2), nn.ReLU(), ResidualBlock(outer // 2, outer, 2)
        )
        self.stacks = nn.ModuleList(
            nn.Sequential(Hourglass(widths), make_conv_block(outer, width, "batch"))
            for _ in range(STACK_COUNT)
        )
        self.inputs = nn.ModuleList(_make_conv_norm(outer, outer, 1) for _ in range(STACK_COUNT - 1))
        self.outputs = nn.ModuleList(_make_conv_norm(width, outer, 1) for _ in range(STACK_COUNT - 1))
        self.joins = nn.ModuleList(ResidualBlock(outer, outer) for _ in range(STACK_COUNT - 1))

    def forward(self, images: Tensor) -> list[Tensor]:
        x = self.stem(images)
        maps = [self.stacks[0](x)]
        for i, join in enumerate(self.joins):
            x = join(F.relu(self.inputs[i](x) + self.outputs[i](maps[i])))
            maps.append(self.stacks[i + 1](x))
        return maps
