"""`--recipe paper` against the papers' released configurations, which docs/recipes.md cites."""

from dataclasses import asdict, replace

import numpy as np
import pytest
import torch

from cpseg_fast.config import Config
from cpseg_fast.data.batches import Batches
from cpseg_fast.data.coco import read_coco
from cpseg_fast.engine.training.optimizer import Optimizer, compute_learning_rate
from cpseg_fast.engine.training.recipes import resolve_config
from tests.models.variants import SQUARE, make_batch, make_model

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def dataset(shapes):
    return read_coco(shapes.images, shapes.val)


def resolve_paper_config(dataset, model, **overrides):
    return resolve_config(dataset, CPU, {"model": model, "recipe": "paper", **overrides})


@pytest.mark.parametrize(
    ("model", "batch_size", "rates_by_step"),
    [
        ("contour", 4, {500: 0.002, 59_999: 0.002, 60_001: 2e-4, 80_001: 2e-5}),
        ("polarmask", 16, {8 * 7393 - 1: 0.01, 8 * 7393 + 1: 1e-3, 11 * 7393 - 1: 1e-3, 11 * 7393 + 1: 1e-4}),
        ("condinst", 16, {1000: 0.01, 59_999: 0.01, 60_001: 1e-3, 80_001: 1e-4}),
        ("extremenet", 24, {0: 2.5e-4, 199_999: 2.5e-4, 200_001: 2.5e-5, 249_999: 2.5e-5}),
    ],
)
def test_global_batch_size_and_schedule(dataset, model, batch_size, rates_by_step):
    config = resolve_paper_config(dataset, model)
    assert [size * config.divide_batch(size).batch_size for size in (1, 2, 4)] == [batch_size] * 3
    rates = {step: compute_learning_rate(config, step, step / config.steps) for step in rates_by_step}
    assert rates == pytest.approx(rates_by_step)


def test_ranks_together_draw_images_of_single_process(dataset):
    def get_images(config, rank, world_size):
        samples = Batches(dataset, config.divide_batch(world_size), rank, world_size).draw_samples(3)
        return [sample.object_indices.tolist() for sample in samples]

    config = resolve_paper_config(dataset, "contour", short_side=32)
    assert get_images(config, 0, 2) + get_images(config, 1, 2) == get_images(config, 0, 1)
    with pytest.raises(ValueError, match=r"batch_size 4 .* 3 processes"):
        config.divide_batch(3)
    assert Config().divide_batch(3).batch_size == 4  # format 1


def test_condinst_trains_at_640_to_800_and_predicts_at_800(dataset):
    config = resolve_paper_config(dataset, "condinst")
    assert asdict(config).items() >= {"short_side": 800, "nms_threshold": 0.6, "map_levels": 3}.items()
    batches = Batches(dataset, replace(config, short_side=80))
    sides = [sample.pixels.shape[1] for step in range(8) for sample in batches.draw_samples(step)]
    assert 64 <= min(sides) <= 65 and 79 <= max(sides) <= 80
    assert np.mean(sides) == pytest.approx(72, abs=1.5)


def test_extremenet_update_equals_plain_adam(dataset):
    config = resolve_paper_config(dataset, "extremenet")
    layer, expected = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    expected.load_state_dict(layer.state_dict())
    optimizer, adam = Optimizer(layer, config, CPU), torch.optim.Adam(expected.parameters(), 2.5e-4)
    for step, inputs in enumerate(torch.tensor([1e4, *[1.0] * 20])[:, None].expand(-1, 3)):
        optimizer.update(layer(inputs).sum(), compute_learning_rate(config, step, 0))
        adam.zero_grad()
        expected(inputs).sum().backward()
        adam.step()
    torch.testing.assert_close(layer.weight, expected.weight, atol=1e-6, rtol=0)


def test_stem_first_stage_and_batch_norm_stay_frozen(dataset):
    assert all(resolve_paper_config(dataset, name).freeze_stem for name in ("polarmask", "condinst"))
    settings = {"backbone": "resnet10t", "strides": (8, 16), "map_levels": 1, "freeze_stem": True}
    model = make_model(settings | {"pretrained": True}).train()
    backbone = model.pyramid.backbone
    for layer in backbone.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            torch.nn.init.ones_(layer.weight)  # timm initializes each block's last one to 0
    initial = {name: tensor.clone() for name, tensor in backbone.state_dict().items()}
    Optimizer(model, model.config, CPU).update(sum(model(make_batch([SQUARE])).values()), 0.1)
    changed = {name for name, tensor in backbone.state_dict().items() if not tensor.equal(initial[name])}
    later_stages = ("layer2", "layer3", "layer4")
    assert changed == {name for name in initial if name.startswith(later_stages) and initial[name].ndim == 4}
    assert all(parameter.requires_grad for parameter in make_model(settings).parameters())  # not pretrained
