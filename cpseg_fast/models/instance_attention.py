"""Attention from each location to the encoder's cells of its own object.

The attention weights are supervised with the objects' masks, so a few hundred steps train them. A location
receives the mean of its object's features, which identifies the class, and the object's ellipse of inertia,
which gives the extent of a long object.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cpseg_fast
from cpseg_fast.config import Config
from cpseg_fast.models.encoder import ENCODER_STRIDE
from cpseg_fast.models.encoder_pyramid import make_normalized_conv
from cpseg_fast.models.folding import ConvBlock
from cpseg_fast.models.layers import make_conv_block, make_output_layer

EMBEDDING_WIDTH = 32
EMBEDDING_SCALE = 0.4
DIRECTION_COUNT = 12  # over 180 degrees; the variance of the attended cells is measured along each
LENGTH_UNIT = 2 * ENCODER_STRIDE  # in pixels
MIN_VARIANCE = 0.02  # about that of one cell, in squared length units
LOG_PRECISION_RANGE = (-4, 3)


class AttentionOutputs(NamedTuple):
    features: Tensor  # [B,Q,D]
    logits: Tensor  # [B,Q,h,w] float32; each query's weights are their softmax over the cells


class InstanceAttention(nn.Module):
    """A logit is the product of two embeddings, plus the cell's foreground score, minus the squared distance
    between the object centers that the query and the cell predict, times a precision that the query predicts.
    """

    def __init__(self, config: Config, encoder_channels: int) -> None:
        super().__init__()
        width, key_width = config.width, math.ceil(config.width / 2)
        # Both output an offset to the object's center (2), a scalar (1) and the embedding.
        self.query_layer = make_output_layer(width, 3 + EMBEDDING_WIDTH)
        self.key_block = make_conv_block(width, key_width, "batch")
        self.key_layer = make_output_layer(key_width, 3 + EMBEDDING_WIDTH)
        self.value_projection = make_normalized_conv(encoder_channels, width, 1)
        self.mixer = nn.Sequential(
            ConvBlock(*make_normalized_conv(2 * width + 2 + DIRECTION_COUNT, 2 * width, 1), nn.ReLU()),
            make_normalized_conv(2 * width, width, 1),
        )
        angles = torch.arange(DIRECTION_COUNT) * (math.pi / DIRECTION_COUNT)
        directions = torch.stack([angles.cos(), angles.sin()], 1)
        self.direction_products: Tensor  # [4,DIRECTION_COUNT]
        self.register_buffer("direction_products", _compute_outer_products(directions).T, persistent=False)

    def forward(
        self, features: Tensor, points: Tensor, strides: Tensor, level: Tensor, encoder_features: Tensor
    ) -> AttentionOutputs:
        """Update the `features` [B,Q,D] of the locations at `points` [Q,2], whose levels have `strides` [Q].

        `level` [B,D,h,w] is the pyramid's level at the stride of `encoder_features` [B,C,h,w].
        """
        height, width = level.shape[2:]
        queries = self.query_layer(features).float()
        keys = self.key_layer(self.key_block(level).flatten(2).mT).float()
        values = self.value_projection(encoder_features).flatten(2).mT.float()
        image_size = (height * ENCODER_STRIDE, width * ENCODER_STRIDE)
        cells = cpseg_fast.locations(image_size, (ENCODER_STRIDE,), device=level.device) / LENGTH_UNIT
        origins, units_to_strides = points / LENGTH_UNIT, LENGTH_UNIT / strides[:, None]

        with torch.autocast(level.device.type, enabled=False):  # squared coordinates cancel below
            precision = queries[..., 2:3].clamp(*LOG_PRECISION_RANGE).exp() * (units_to_strides**2 / 8)
            query_centers, key_centers = origins + queries[..., :2], cells + keys[..., :2]
            # The square of a query's center is the same for all cells, so the softmax does not need it.
            query_terms = [EMBEDDING_SCALE * queries[..., 3:], 2 * precision * query_centers, -precision]
            key_terms = [keys[..., 3:], key_centers, key_centers.square().sum(2, keepdim=True)]
            logits = torch.baddbmm(
                keys[..., 2:3].mT, torch.cat(query_terms, 2), torch.cat(key_terms, 2).mT, beta=2
            )
            moments = torch.cat([cells, _compute_outer_products(cells)], 1).expand(values.shape[0], -1, -1)
            means = logits.softmax(2) @ torch.cat([values, moments], 2)
            pooled, centroids, second_moments = means.split([values.shape[2], 2, 4], 2)
            variances = (second_moments - _compute_outer_products(centroids)) @ self.direction_products
            log_variances = ((variances.clamp(min=0) + MIN_VARIANCE) * units_to_strides**2).log()
            offsets = (centroids - origins) * units_to_strides

        inputs = torch.cat([features.float(), pooled, offsets, log_variances], 2)
        update = self.mixer(inputs[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1)[:, 0]
        return AttentionOutputs(F.relu(features + update), logits.unflatten(2, (height, width)))


def _compute_outer_products(vectors: Tensor) -> Tensor:
    """Return [...,4]: xx, xy, yx and yy of `vectors` [...,2]."""
    return (vectors[..., :, None] * vectors[..., None, :]).flatten(-2)
