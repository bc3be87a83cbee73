"""Freezing of the first layers of a pretrained backbone, as in the released PolarMask and CondInst."""

import torch
from torch import nn

from cpseg_fast.models.backbone import Pyramid

MAX_FROZEN_STRIDE = 4  # of a ResNet's first stage
PROBE_SIZE = 64


def freeze_stem(pyramid: Pyramid, channel_count: int) -> None:
    """Freeze the backbone's batch norm layers, and every parameter that its features up to stride 4 use.

    Autograd identifies those parameters, because the architectures name and order their layers differently.
    """
    backbone = pyramid.backbone.eval()
    parameters = list(backbone.parameters())
    with torch.inference_mode(False), torch.enable_grad():
        features = backbone(torch.zeros(1, channel_count, PROBE_SIZE, PROBE_SIZE))
        level_count = max(1, sum(stride <= MAX_FROZEN_STRIDE for stride in pyramid.backbone_strides))
        sums = [x.sum() for x in features[:level_count]]
        gradients = torch.autograd.grad(sums, parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient is not None:
            parameter.requires_grad_(False)
    for layer in backbone.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.requires_grad_(False)
