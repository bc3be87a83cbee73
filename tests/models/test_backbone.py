"""A timm backbone works at any image size and uses all its trainable parameters, or else it is refused."""

import math

import pytest
import torch
import torch.nn.functional as F

from cpseg_fast.config import Config
from cpseg_fast.models.backbone import Pyramid

DEEP_BACKBONES = ["densenet121", "hrnet_w18_small", "tf_efficientnet_lite0", "legacy_seresnet18", "dla34"]


def make_pyramid(backbone, **settings):
    return Pyramid(Config(backbone=backbone, pretrained=False, width=8, **settings), {8, 16, 32, 64})


@pytest.mark.parametrize(
    "backbone",
    [
        "test_convnext",
        "tf_mobilenetv3_small_minimal_100",
        *(pytest.param(name, marks=pytest.mark.deep) for name in DEEP_BACKBONES),
    ],
)
def test_odd_size_gives_features_of_training_canvas(backbone):
    pyramid, images = make_pyramid(backbone, align_backbone=True).eval(), torch.randn(1, 3, 45, 75)
    levels, expected = pyramid(images), pyramid(F.pad(images, (0, 96 - 75, 0, 64 - 45)))
    for stride, level in levels.items():
        assert level.shape[2:] == (math.ceil(45 / stride), math.ceil(75 / stride))
    # The last row and column are at the border of the pyramid's own convolution.
    torch.testing.assert_close(levels[8][..., :5, :9], expected[8][..., :5, :9], rtol=1e-4, atol=1e-4)

    sum(level.sum() for level in levels.values()).backward()
    assert all((parameter.grad is not None) == parameter.requires_grad for parameter in pyramid.parameters())


def test_format_1_settings_keep_unpadded_input():
    assert make_pyramid("tf_mobilenetv3_small_minimal_100").input_padding.compute_padding(45) == 0


@pytest.mark.deep
def test_backbone_with_reflection_padding_takes_single_pixel():
    assert make_pyramid("resnetblur18").eval()(torch.zeros(1, 3, 1, 1))[32].shape == (1, 8, 1, 1)


@pytest.mark.parametrize("backbone", ["small", "test_resnet"])
def test_aligned_backbone_takes_any_channel_count_without_padding(backbone):
    pyramid, input_shapes = make_pyramid(backbone, channel_count=5), []
    pyramid.backbone.register_forward_pre_hook(lambda _, inputs: input_shapes.append(inputs[0].shape))
    assert pyramid(torch.randn(2, 5, 45, 75))[8].shape == (2, 8, 6, 10)
    assert input_shapes == [(2, 5, 45, 75)]
    assert pyramid.backbone.training


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ("xcit_nano_12_p16_224", "has no pyramid"),
        pytest.param("inception_v3", "does not work at every image size", marks=pytest.mark.deep),
        pytest.param("mambaout_femto", "does not work at every image size", marks=pytest.mark.deep),
    ],
)
def test_unusable_backbone_is_refused(backbone, message):
    with pytest.raises(ValueError, match=f"backbone {backbone} {message}"):
        make_pyramid(backbone)
