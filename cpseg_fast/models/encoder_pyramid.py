"""The pyramid of a model with a frozen encoder.

The encoder supplies what is where, at stride 16. Two narrow convolutions over the pixels supply the edges.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from cpseg_fast.config import Config
from cpseg_fast.models.backbone import Residual
from cpseg_fast.models.encoder import ENCODER_STRIDE, FrozenEncoder
from cpseg_fast.models.folding import ConvBlock
from cpseg_fast.models.layers import make_conv_block, upsample_nearest

STEM_STRIDE = 4
CONTEXT_STRIDE = 64  # levels are computed up to at least this stride, for their receptive field


def make_normalized_conv(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, padding: int = 0
) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))


class EncoderPyramid(nn.Module):
    """Levels of `config.width` channels at `config.strides`, and the detail features."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, (fine_width, coarse_width) = config.width, config.stage_widths[:2]
        self.encoder = FrozenEncoder(config)
        self.stem = ConvBlock(*make_normalized_conv(3, fine_width, 6, STEM_STRIDE, padding=1), nn.ReLU())
        self.detail = make_conv_block(fine_width, coarse_width, "batch", stride=2)
        self.detail_projection = make_normalized_conv(coarse_width, width, 3, stride=2, padding=1)
        self.encoder_projection = make_normalized_conv(self.encoder.channel_count, width, 1)
        stage_count = (max(CONTEXT_STRIDE, *config.strides) // ENCODER_STRIDE).bit_length()
        self.stages = nn.ModuleList(
            nn.Sequential(
                *([make_conv_block(width, width, "batch", stride=2)] if index else []),
                Residual(make_conv_block(width, width, "batch")),
            )
            for index in range(stage_count)
        )
        self.lateral = nn.ModuleDict(
            {
                str(stride): nn.Conv2d(channels, width, 1)
                for stride, channels in ((8, coarse_width), (4, fine_width))
                if stride >= config.strides[0]
            }
        )

    def forward(self, images: Tensor, features: Tensor) -> tuple[dict[int, Tensor], list[Tensor]]:
        """Return [B,width,ceil(H/s),ceil(W/s)] by stride s, and the inputs of `DetailMapBranch`.

        `features` is the output of `encoder` for `images`.
        """
        height, width = images.shape[2:]
        bottom, right = (
            features.shape[2] * ENCODER_STRIDE - height,
            features.shape[3] * ENCODER_STRIDE - width,
        )
        fine = self.stem(F.pad(images, (0, right, 0, bottom)))
        details = {4: fine, 8: self.detail(fine)}

        x = self.detail_projection(details[8]) + self.encoder_projection(features)
        levels = {ENCODER_STRIDE << index: (x := stage(x)) for index, stage in enumerate(self.stages)}
        for name, lateral in self.lateral.items():
            stride = int(name)
            rows, columns = (height + stride - 1) // stride, (width + stride - 1) // stride
            levels[stride] = lateral(details[stride][..., :rows, :columns])
        for stride in sorted(levels, reverse=True)[1:]:
            levels[stride] = levels[stride] + upsample_nearest(levels[2 * stride], 2, levels[stride])
        return levels, [levels[ENCODER_STRIDE], details[8], details[4]]
