import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from cpseg_fast.config import Config
from cpseg_fast.engine.training.muon import MAX_CPU_BLOCK_ROWS, Muon
from cpseg_fast.engine.training.optimizer import Optimizer


def orthogonalize_by_svd(matrix):
    """Newton-Schulz iterations apply a scalar polynomial to the singular values."""
    u, values, vh = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (u * values) @ vh * max(matrix.shape) ** 0.5


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(1, 100), st.integers(1, 40), st.sampled_from([1, 3]), st.integers(1, 100), st.booleans())
@example(2 * MAX_CPU_BLOCK_ROWS + 5, 20, 3, 100, True)
def test_muon_equals_svd(out_channels, in_channels, side, rank, is_nhwc):
    torch.manual_seed(0)
    layout = torch.channels_last if is_nhwc else torch.contiguous_format
    weight = nn.Parameter(torch.randn(out_channels, in_channels, side, side).to(memory_format=layout))
    optimizer = Muon([weight], 0.5, 0.1, torch.float32)
    expected = weight.detach().double().flatten(1)
    momentum = torch.zeros_like(expected)
    for _ in range(2):
        gradient = torch.randn(out_channels, rank) @ torch.randn(rank, expected.shape[1])
        weight.grad = gradient.view(weight.shape)
        optimizer.step()
        momentum = 0.9 * momentum + 0.1 * gradient
        blocks = (0.1 * gradient + 0.9 * momentum).chunk(math.ceil(out_channels / MAX_CPU_BLOCK_ROWS))
        expected = 0.95 * expected - 0.5 * 0.2 * torch.cat([orthogonalize_by_svd(block) for block in blocks])
        torch.testing.assert_close(weight.detach().double().flatten(1), expected, atol=2e-3, rtol=0)


def test_muon_ignores_zero_gradient_and_propagates_nan():
    weights = [nn.Parameter(torch.ones(4, 2, 3, 3)) for _ in range(2)]
    optimizer = Muon(weights, 0.1, 0.0, torch.float32)
    weights[0].grad, weights[1].grad = torch.zeros(4, 2, 3, 3), torch.ones(4, 2, 3, 3)
    weights[1].grad[0, 0, 0, 0] = torch.nan
    optimizer.step()
    assert (weights[0] == 1).all() and not optimizer.state[weights[0]]["momentum"].any()
    assert weights[1].isnan().all()


@pytest.mark.parametrize("clip_norm", [1.0, 1e3])
def test_gradients_are_clipped_to_total_norm(clip_norm):
    model = nn.Sequential(nn.Conv2d(30, 37, 3), nn.Linear(5, 3)).to(memory_format=torch.channels_last)
    config = Config(optimizer="sgd", weight_decay=0.0, clip_norm=clip_norm)
    initial = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    gradient = torch.randn_like(initial)
    values = torch.cat([parameter.flatten() for parameter in model.parameters()])
    Optimizer(model, config, torch.device("cpu")).update(values @ gradient, 1.0)
    updated = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    torch.testing.assert_close(initial - updated, gradient * min(1, clip_norm / gradient.norm()))
