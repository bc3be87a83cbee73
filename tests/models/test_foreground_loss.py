"""The class-agnostic map's loss, against a loop over the objects."""

import pytest
import torch

from cpseg_fast import Polygons, rasterize
from cpseg_fast.models import Batch
from cpseg_fast.models.losses.foreground import LOSS_WEIGHT, compute_foreground_loss
from tests.generators import make_rectangle


@pytest.mark.parametrize("seed", range(3))
def test_loss_and_gradient_match_loop(seed):
    torch.manual_seed(seed)
    corners, sides = torch.randint(0, 24, (6, 2)), 4 * torch.randint(1, 4, (6, 2))
    boxes = torch.cat([corners, corners + sides], 1).tolist()
    polygons = Polygons.from_coco([[make_rectangle(*box)] for box in boxes])
    image_index, crowd = torch.arange(6) // 3, torch.arange(6) == 4
    batch = Batch(torch.zeros(2, 3, 36, 40), polygons, torch.arange(6), image_index, crowd)
    logits, masks = torch.randn(2, 1, 36, 40, requires_grad=True), rasterize(polygons, (36, 40))

    losses = []
    for index in (~crowd).nonzero()[:, 0]:
        is_in_image, (x0, y0, x1, y1) = image_index == image_index[index], boxes[index]
        target = masks[is_in_image & ~crowd].any(0)
        probabilities = logits[image_index[index], 0].sigmoid() * (
            target | ~masks[is_in_image & crowd].any(0)
        )
        margin = max(x1 - x0, y1 - y0) // 4
        window = slice(max(0, y0 - margin), y1 + margin), slice(max(0, x0 - margin), x1 + margin)
        p, t = probabilities[window], target[window]
        losses.append(1 - 2 * (p * t).sum() / (p.square().sum() + t.sum() + 1))
    expected, actual = LOSS_WEIGHT * torch.stack(losses).mean(), compute_foreground_loss(logits, batch, 1)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (actual, expected)))
