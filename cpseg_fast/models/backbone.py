"""Backbones and the feature pyramid."""

from itertools import pairwise
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from cpseg_fast.config import Config
from cpseg_fast.models.backbone_probe import InputPadding, probe_backbone
from cpseg_fast.models.folding import apply_conv
from cpseg_fast.models.layers import make_conv_block


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        (block,) = self
        return block(x, addend=x)


class SmallBackbone(nn.Module):
    """A network that two CPU cores train from scratch in minutes. Each stage halves the resolution."""

    def __init__(self, widths: tuple[int, ...], channel_count: int = 3) -> None:
        super().__init__()
        self.stages = nn.ModuleList([make_conv_block(channel_count, widths[0], "batch", stride=2)])
        for in_channels, width in pairwise(widths):
            downsample = make_conv_block(in_channels, width, "batch", stride=2)
            self.stages.append(nn.Sequential(downsample, Residual(make_conv_block(width, width, "batch"))))

    def forward(self, x: Tensor) -> list[Tensor]:
        return [x := stage(x) for stage in self.stages]


def get_timm_config(name: str) -> Any:
    """Return timm's record of the input format and the weights of model `name`."""
    import timm  # takes a second or two, and the small backbone does not need it

    try:
        if timm.is_model(name):
            return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:  # the tag after the dot is unknown
        raise ValueError(f"backbone {name}: {error}") from error
    raise ValueError(f"backbone must be 'small' or a timm model, not {name!r}")


def build_backbone(config: Config) -> tuple[nn.Module, dict[int, int]]:
    """Return a module that outputs a list of feature maps, and the channel count at each stride."""
    if config.backbone == "small":
        small = SmallBackbone(config.stage_widths, config.channel_count)
        return small, {2 << i: w for i, w in enumerate(config.stage_widths)}

    import timm

    name, timm_config = config.backbone, get_timm_config(config.backbone)
    try:
        backbone = timm.create_model(
            name, features_only=True, in_chans=config.channel_count, pretrained_cfg=timm_config
        )
    except (RuntimeError, AssertionError, AttributeError) as error:
        raise ValueError(f"backbone {name} has no feature maps ({error}): choose another one") from error
    info: Any = backbone.feature_info
    strides = info.reduction()
    channels = dict(zip(strides, info.channels(), strict=True))
    if strides[0].bit_count() != 1 or any(coarse != 2 * fine for fine, coarse in pairwise(strides)):
        raise ValueError(f"backbone {name} has no pyramid: its strides are {strides}")
    return backbone, channels


class Pyramid(nn.Module):
    """A backbone and an FPN (Lin et al., 2017) that computes only the levels that `strides` requires."""

    def __init__(self, config: Config, strides: set[int]) -> None:
        super().__init__()
        self.backbone, channels = build_backbone(config)
        self.backbone_strides = list(channels)
        self.frozen_statistics, self.outputs_stem = config.pretrained, config.map_detail
        width, top_stride = config.width, max(channels)
        if min(strides) < min(channels):
            raise ValueError(f"backbone {config.backbone} has no level at stride {min(strides)}")

        lateral_strides = [s for s in reversed(channels) if s >= min(*strides, top_stride)]
        self.channel_count, self.input_padding = config.channel_count, InputPadding()
        if config.backbone != "small":
            self.input_padding = probe_backbone(
                self.backbone,
                config.backbone,
                config.channel_count,
                channels,
                lateral_strides,
                config.align_backbone,
            )
        extra_strides = [top_stride << i for i in range(1, (max(strides) // top_stride).bit_length())]
        self.lateral = nn.ModuleDict({str(s): nn.Conv2d(channels[s], width, 1) for s in lateral_strides})
        self.extra = nn.ModuleDict(
            {str(s): nn.Conv2d(width, width, 3, stride=2, padding=1) for s in extra_strides}
        )
        # With the small backbone, the towers replace the FPN's smoothing convolutions.
        smoothed = strides & set(lateral_strides) if config.backbone != "small" else set()
        self.smooth = nn.ModuleDict({str(s): nn.Conv2d(width, width, 3, padding=1) for s in sorted(smoothed)})

    def download_weights(self, name: str) -> None:
        """Load the ImageNet weights of timm model `name` into the backbone, from timm's hub or cache."""
        import timm

        try:
            pretrained = timm.create_model(
                name, features_only=True, in_chans=self.channel_count, pretrained=True
            )
        except Exception as error:  # the hub's client raises many exception types
            advice = "train without them with --no-pretrained, or with --backbone small"
            raise ValueError(f"cannot get the ImageNet weights of {name} ({error}): {advice}") from error
        self.backbone.load_state_dict(pretrained.state_dict())

    def train(self, mode: bool = True) -> "Pyramid":
        super().train(mode)
        if self.frozen_statistics:  # small batches estimate batch norm statistics worse than ImageNet did
            self.backbone.eval()
        return self

    def forward(self, images: Tensor) -> dict[int, Tensor]:
        """Return [B,width,ceil(H/s),ceil(W/s)] for each stride s, and with `map_detail` the stem's output."""
        features = self._compute_features(images)
        levels = {2: features[2]} if self.outputs_stem else {}
        top_down = None
        for name, lateral in self.lateral.items():
            top_down = apply_conv(lateral, features[int(name)], coarser=top_down)
            levels[int(name)] = apply_conv(self.smooth[name], top_down) if name in self.smooth else top_down
        for i, (name, extra) in enumerate(self.extra.items()):
            finer = levels[int(name) // 2]
            levels[int(name)] = extra(F.relu(finer) if i else finer)
        return levels

    def _compute_features(self, images: Tensor) -> dict[int, Tensor]:
        """Run the backbone. Zero padding, as in a training batch, keeps its maps aligned at any size."""
        if self.input_padding == InputPadding():
            return dict(zip(self.backbone_strides, self.backbone(images), strict=True))
        height, width = images.shape[2:]
        bottom, right = map(self.input_padding.compute_padding, (height, width))
        features = self.backbone(F.pad(images, (0, right, 0, bottom)))
        return {
            stride: x[..., : (height + stride - 1) // stride, : (width + stride - 1) // stride]
            for stride, x in zip(self.backbone_strides, features, strict=True)
        }
