import math

import pytest
import torch

from cpseg_fast import polar_decode
from cpseg_fast.compat.polarmask import MaskIOULoss, distance2mask


def test_loss_is_weighted_sum_divided_by_avg_factor():
    pred, target = torch.tensor([[1.0, 1], [4, 4]]), torch.tensor([[2.0, 2], [1, 1]])
    loss = MaskIOULoss()(pred, target, torch.tensor([1.0, 0.5]), avg_factor=torch.tensor(4.0))
    assert loss.item() == pytest.approx((math.log(2) + 0.5 * math.log(4)) / 4)


def test_distance2mask_matches_transposed_polar_decode():
    points, distances = torch.rand(5, 2) * 50, torch.rand(5, 36) * 30
    contours = distance2mask(points, distances, torch.arange(0, 360, 10) / 180 * math.pi)
    torch.testing.assert_close(contours, polar_decode(points, distances).mT, atol=1e-4, rtol=0)


def test_distance2mask_clamps_and_is_differentiable():
    distances = torch.tensor([[99.0, 99, 2, 99]], requires_grad=True)
    contours = distance2mask(torch.tensor([[5.0, 5]]), distances, torch.arange(4) * math.pi / 2, (10, 20, 3))
    torch.testing.assert_close(contours, torch.tensor([[[5.0, 19, 5, 0], [9, 5, 3, 5]]]), atol=1e-4, rtol=0)
    contours[0, 1].sum().backward()
    assert distances.grad[0].tolist() == pytest.approx([0, 0, -1, 0], abs=1e-6)
