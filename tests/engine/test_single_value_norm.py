import math

import torch
from torch import nn

from cpseg_fast.engine.train import train
from cpseg_fast.engine.training.single_value_norm import allow_single_value_norm


def test_only_single_values_use_running_statistics():
    layer, single, pair = nn.BatchNorm2d(2, eps=1e-12), torch.full((1, 2, 1, 1), 3.0), torch.ones(1, 2, 1, 2)
    with allow_single_value_norm(layer):
        torch.testing.assert_close(layer(single), single)
        assert not layer.running_mean.any()
        torch.testing.assert_close(layer(pair), 0 * pair)
        assert layer.running_mean.all()


def test_one_tiny_crop_per_step_trains(tiny, tmp_path):
    run = train(out=tmp_path, steps=2, **tiny | {"batch_size": 1, "crop": 8})
    assert math.isfinite(run.read_log()[-1]["loss"])
