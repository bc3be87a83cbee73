"""A frozen pretrained timm model that turns an image into one feature vector for each 16x16 pixels."""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cpseg_fast.config import Config
from cpseg_fast.models.backbone import get_timm_config

ENCODER_STRIDE = 16


class EncoderUnavailableError(ValueError):
    """An encoder's weights are neither cached nor downloadable."""


class FrozenEncoder(nn.Module):
    """The deepest feature map of `config.encoder` whose stride is at most `ENCODER_STRIDE`.

    The image is resized so that this map has stride `ENCODER_STRIDE`: by 14/16 for a patch size of 14.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        if config.channel_count != 3:
            raise ValueError(
                f"encoder {config.encoder} reads gray or RGB images, but these have "
                f"{config.channel_count} channels: select one or three with --channels"
            )
        self.name = config.encoder
        self.model, self.feature_index = _create_model(config.encoder, pretrained=False)
        info = self.model.feature_info[self.feature_index]
        self.patch_size, self.channel_count = info["reduction"], info["num_chs"]
        self.requires_grad_(False).eval()

        # From the run's normalization to the one of the encoder's training.
        timm_config = get_timm_config(config.encoder)
        statistics = [config.pixel_mean, config.pixel_std, timm_config.mean, timm_config.std]
        run_mean, run_std, mean, std = torch.tensor(statistics)[..., None, None]
        self.scale: Tensor
        self.shift: Tensor
        self.register_buffer("scale", run_std / std, persistent=False)
        self.register_buffer("shift", (run_mean - mean) / std, persistent=False)

    def download_weights(self) -> None:
        """Load the pretrained weights."""
        self.model.load_state_dict(download_encoder_weights(self.name))

    def train(self, mode: bool = True) -> "FrozenEncoder":
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        """Return [B,channel_count,ceil(H/16),ceil(W/16)] for normalized `images` [B,3,H,W]."""
        height, width = images.shape[2:]
        rows, columns = ((side + ENCODER_STRIDE - 1) // ENCODER_STRIDE for side in (height, width))
        x = F.pad(images, (0, columns * ENCODER_STRIDE - width, 0, rows * ENCODER_STRIDE - height))
        if self.patch_size != ENCODER_STRIDE:
            x = F.interpolate(x, (rows * self.patch_size, columns * self.patch_size), mode="bilinear")
        (features,) = self.model.forward_intermediates(
            x * self.scale + self.shift, indices=[self.feature_index], norm=True, intermediates_only=True
        )
        return features


@lru_cache(maxsize=1)
def download_encoder_weights(name: str) -> dict[str, Tensor]:
    """Return the state dict of `FrozenEncoder.model`, from timm's hub or cache."""
    try:
        return _create_model(name, pretrained=True)[0].state_dict()
    except Exception as error:  # the hub's client raises many exception types
        raise EncoderUnavailableError(f"cannot get the weights of encoder {name} ({error})") from error


def _create_model(name: str, *, pretrained: bool) -> tuple[Any, int]:
    """Return timm model `name` without the layers after the selected feature map, and that map's index."""
    import timm

    if not timm.is_model(name):
        raise ValueError(f"encoder must be a timm model or empty, not {name!r}")
    options: dict[str, Any] = {"dynamic_img_size": True} if get_timm_config(name).fixed_input_size else {}
    try:
        model: Any = timm.create_model(name, pretrained=pretrained, **options)
        index = max(i for i, info in enumerate(model.feature_info) if info["reduction"] <= ENCODER_STRIDE)
        model.prune_intermediate_layers([index], prune_head=True)
    except (TypeError, AttributeError) as error:
        raise ValueError(f"encoder {name} has no feature map for images of any size: {error}") from error
    return model, index
