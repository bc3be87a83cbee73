from dataclasses import replace

import pytest
import torch

from cpseg_fast import locations
from cpseg_fast.models.instance_attention import EMBEDDING_SCALE, LENGTH_UNIT, MIN_VARIANCE
from cpseg_fast.models.losses.attention import compute_attention_losses
from cpseg_fast.models.losses.dense import assign_locations
from tests.models.variants import SQUARE, make_batch, make_model

SETTINGS = {"encoder": "test_vit", "stage_widths": (4, 8), "instance_attention": True, "strides": (16, 32)}


def test_logits_and_geometry_match_definitions():
    attention, captured = make_model(SETTINGS).attention, {}
    for name in ("query_layer", "key_layer", "mixer"):
        getattr(attention, name).register_forward_hook(
            lambda _, inputs, output, name=name: captured.update({name: (inputs[0], output)})
        )
    for layer in (attention.query_layer, attention.key_layer):
        torch.nn.init.normal_(layer.weight, std=0.2)
    points, strides = torch.tensor([[24.0, 8.0], [48.0, 16.0]]), torch.tensor([16.0, 32.0])
    outputs = attention(
        torch.randn(1, 2, 8), points, strides, torch.randn(1, 8, 3, 5), torch.randn(1, 64, 3, 5)
    )

    queries, keys, cells = (
        captured["query_layer"][1][0],
        captured["key_layer"][1][0],
        locations((48, 80), (16,)),
    )
    distances = torch.cdist(points + LENGTH_UNIT * queries[:, :2], cells + LENGTH_UNIT * keys[:, :2])
    logits = EMBEDDING_SCALE * queries[:, 3:] @ keys[:, 3:].T + 2 * keys[:, 2]
    weights = (logits - queries[:, 2:3].exp() * (distances / strides[:, None]) ** 2 / 8).softmax(1).detach()
    torch.testing.assert_close(outputs.logits[0].flatten(1).softmax(1), weights)
    for geometry, row, point, stride in zip(
        captured["mixer"][0][0, 16:, 0].T, weights, points, strides, strict=True
    ):
        torch.testing.assert_close(geometry[:2], (row @ cells - point) / stride)
        variances = torch.cov(cells.T, aweights=row, correction=0).diag() + MIN_VARIANCE * LENGTH_UNIT**2
        torch.testing.assert_close(geometry[[2, 8]].exp(), variances / stride**2, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("strides", [(16, 32), (4, 8, 16)])
def test_loss_is_zero_only_for_object_distribution(strides):
    model = make_model(SETTINGS | {"strides": strides, "reach": 1.0})
    batch = make_batch([[[0, 0, 40, 0, 40, 32, 0, 32]]])
    outputs, targets = model.outputs(batch.images), assign_locations(model, batch, 4, "ray")
    areas = torch.tensor([[2, 2, 1, 0, 0], [2, 2, 1, 0, 0], [0, 0, 0, 0, 0]]) + 1e-9

    def compute_loss(logits):
        changed = replace(outputs, attention_logits=logits.expand_as(outputs.attention_logits))
        return compute_attention_losses(changed, batch, targets)["attention"].item()

    assert compute_loss(areas.log()) == pytest.approx(0, abs=1e-5)
    expected = (0.8 * torch.tensor(0.2 * 15).log() + 0.2 * torch.tensor(0.1 * 15).log()).item()
    assert compute_loss(torch.zeros(3, 5)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("segmentations", [[], [SQUARE]])
@pytest.mark.parametrize("settings", [{}, {"model": "condinst"}, {"precision": "bfloat16"}], ids=str)
def test_every_trained_parameter_has_finite_gradient(settings, segmentations):
    model = make_model(SETTINGS | settings)
    sum(model(make_batch(segmentations)).values()).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.requires_grad)


def test_attention_without_encoder_is_rejected():
    with pytest.raises(ValueError, match="instance_attention needs an encoder"):
        make_model({"instance_attention": True})
