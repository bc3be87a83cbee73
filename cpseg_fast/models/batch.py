"""The training batch, and batch normalization that ignores its padding."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cpseg_fast import Polygons


class Batch(NamedTuple):
    """B training images and their N objects.

    A batch with static shapes ends in padding objects: crowds of zero area at the origin of image 0, which
    produce no target. `padding` marks them, and is None in a batch that has none.
    """

    images: Tensor  # [B,3,H,W], normalized
    polygons: Polygons
    labels: Tensor  # [N]
    image_index: Tensor  # [N]
    crowd: Tensor  # [N] bool: ignored regions, neither foreground nor background
    padding: Tensor | None = None  # [N] bool
    encoder_features: Tensor | None = None  # [B,C,H/16,W/16]: the frozen encoder's output, if it is cached

    def to(self, device: torch.device) -> "Batch":
        """Return the batch on `device`. Copies from pinned memory do not block."""
        fields: Any = (None if field is None else field.to(device, non_blocking=True) for field in self)
        return Batch(*fields)


@contextmanager
def exclude_from_batch_norm(network: nn.Module, padding: Tensor | None) -> Iterator[None]:
    """Within the block, the `BatchNorm2d` layers of `network` take statistics from the real samples only.

    Args:
        network: A module whose input has one sample for each element of `padding`.
        padding: Bool `[N]`, true for the samples to exclude. None leaves the layers unchanged.
    """
    if padding is None:
        yield
        return
    layers = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d) and layer.training]
    is_real = ~padding
    sample_count = is_real.sum()
    weights = is_real / sample_count.clamp(min=1)
    for layer in layers:
        vars(layer)["forward"] = partial(_apply_weighted_batch_norm, layer, weights, sample_count)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _apply_weighted_batch_norm(layer: Any, weights: Tensor, sample_count: Tensor, x: Tensor) -> Tensor:
    """`weights [N]` are `1 / sample_count` or 0. With no real sample the running statistics do not change."""
    weights = weights[:, None]
    mean = (x.mean((2, 3), dtype=torch.float32) * weights).sum(0)
    centered = x - mean[:, None, None]
    variance = (centered.square().mean((2, 3)) * weights).sum(0)
    with torch.no_grad():
        value_count, has_samples = sample_count * (x.shape[2] * x.shape[3]), sample_count > 0
        momentum = layer.momentum * has_samples
        layer.running_mean.lerp_(mean, momentum)
        layer.running_var.lerp_(variance * (value_count / (value_count - 1).clamp(min=1)), momentum)
        layer.num_batches_tracked.add_(has_samples)
    # Unit variance keeps the outputs of a batch without real samples finite in float16.
    scale = layer.weight * (variance.where(has_samples, 1) + layer.eps).rsqrt()
    return torch.addcmul(layer.bias[:, None, None], centered, scale[:, None, None]).to(x.dtype)
