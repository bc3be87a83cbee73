"""A map branch that takes its edges from the first convolutions over the pixels."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from cpseg_fast.config import Config
from cpseg_fast.models.folding import (
    REGION_MARGIN,
    apply_upsampling_conv,
    can_use_native_kernel,
    project_to_blocks,
)
from cpseg_fast.models.layers import make_conv_block, shuffle_pixels


class DetailMapBranch(nn.Module):
    """A map of the whole image: a pyramid level, upsampled by learned weights and added to finer features.

    `widths` are the channels of those features, each at half the stride of the one before, down to `stride`.
    """

    def __init__(self, config: Config, channels: int, widths: Sequence[int], stride: int) -> None:
        super().__init__()
        self.upscale_factor = stride // config.map_stride
        self.expansions = nn.ModuleList(
            nn.Conv2d(coarse, 4 * fine, 1) for coarse, fine in pairwise((config.width, *widths))
        )
        self.convs = nn.ModuleList(make_conv_block(width, width, "batch") for width in widths)
        self.output = nn.Linear(widths[-1], channels * self.upscale_factor**2)

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        """Return one map [B,channels,h,w] at `map_stride`, from the level and the finer features."""
        x, *details = inputs
        for expansion, conv, detail in zip(self.expansions, self.convs, details, strict=True):
            x = conv(apply_upsampling_conv(expansion, x, detail))
        weight = self.output.weight.expand(x.shape[0], -1, -1)
        planes = torch.baddbmm(self.output.bias[:, None], weight, x.flatten(2))
        return [shuffle_pixels(planes.unflatten(2, x.shape[2:]), self.upscale_factor)]

    def supports_regions(self, images: Tensor) -> bool:
        """Return whether `compute_regions` applies to the features of `images`."""
        has_one_stage = (len(self.convs), self.upscale_factor) == (1, 2)
        return has_one_stage and not self.training and can_use_native_kernel(images, self.output.weight)

    def compute_regions(self, inputs: list[Tensor], regions: np.ndarray) -> Tensor:
        """Return the map of `forward` in `regions`, int64 [N,5] as (image, x0, y0, x1, y1) in its cells."""
        (level, detail), (expansion,), (conv,) = inputs, self.expansions, self.convs
        detail_regions = (regions + np.array([0, 0, 0, 1, 1])) // [1, 2, 2, 2, 2]
        padded_regions = detail_regions + REGION_MARGIN * np.array([0, -1, -1, 1, 1])
        x = apply_upsampling_conv(expansion, level, detail, padded_regions)
        x = conv(x, regions=detail_regions)
        return project_to_blocks(self.output, x, regions)
