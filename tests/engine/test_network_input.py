import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cpseg_fast.config import Config
from cpseg_fast.engine.inference.batching import build_network_input


@pytest.mark.parametrize("seed", range(48))
def test_cpu_input_matches_antialiased_interpolation(seed):
    rng = np.random.default_rng(seed)
    source_count, channel_count = [(1, 3), (3, 3), (2, 2), (4, 4)][seed % 4]
    height, width, *size = rng.integers(1, 70, 4).tolist()
    size = (height if seed % 5 == 0 else size[0], width if seed % 7 == 0 else size[1])
    mean, std = torch.rand(2, channel_count, 1, 1) + 0.2
    statistics = {"pixel_mean": tuple(mean.flatten().tolist()), "pixel_std": tuple(std.flatten().tolist())}
    config = Config(channel_count=channel_count, **statistics)
    canvas = torch.randint(256, (2, height + 3, width + 2, source_count), dtype=torch.uint8)
    images = canvas[:, 3:, 1:-1].permute(0, 3, 1, 2)  # views, as tiles are
    pixels = images / 255
    images = (images, images.contiguous(), pixels)[seed % 3]

    expected = (F.interpolate(pixels, size, mode="bilinear", antialias=True) - mean) / std
    actual = build_network_input(list(images), size, config, torch.device("cpu"))
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=0)
