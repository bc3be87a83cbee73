"""The dice loss of a class-agnostic semantic map, in which every object has the same weight."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cpseg_fast import semantic_targets
from cpseg_fast.models.batch import Batch
from cpseg_fast.models.losses.normalizers import compute_normalizer

LOSS_WEIGHT = 3.0
WINDOW_MARGIN = 0.25  # on each side of an object's box, as a fraction of its longer side


def compute_foreground_loss(logits: Tensor, batch: Batch, stride: int) -> Tensor:
    """Return the weighted mean of the dice losses of `logits` [B,1,h,w] in a window around each object.

    Window sums come from summed-area tables, so the cost is linear in the cells plus the objects.
    """
    batch_size, _, height, width = logits.shape
    targets = semantic_targets(
        batch.polygons,
        torch.zeros_like(batch.labels),
        batch.image_index,
        batch_size,
        1,
        (height, width),
        stride=stride,
        crowd=batch.crowd,
    )
    probabilities, is_foreground = logits.float().sigmoid() * (targets >= 0), targets > 0
    terms = torch.cat([probabilities * is_foreground, probabilities.square() + is_foreground], 1)
    tables = F.pad(terms.cumsum(2).cumsum(3), (1, 0, 1, 0))

    boxes = batch.polygons.boxes().float() / stride
    margins = WINDOW_MARGIN * (boxes[:, 2:] - boxes[:, :2]).amax(1, keepdim=True)
    windows = torch.cat([boxes[:, :2] - margins, boxes[:, 2:] + margins], 1).round().long()
    columns, rows = windows[:, 0::2].clamp(0, width), windows[:, 1::2].clamp(0, height)
    index = (batch.image_index[:, None, None] * (height + 1) + rows[:, :, None]) * (width + 1) + columns[
        :, None
    ]
    corners = tables.transpose(0, 1).flatten(1).index_select(1, index.flatten()).unflatten(1, (-1, 2, 2))
    intersections, totals = corners.diff(dim=2).diff(dim=3).flatten(1)
    weights = (~batch.crowd).float()
    return LOSS_WEIGHT * ((1 - 2 * intersections / (totals + 1)) @ weights) / compute_normalizer(weights)
