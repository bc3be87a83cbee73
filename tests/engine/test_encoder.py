"""Training with a frozen encoder. Its weights are random here, and nothing is downloaded."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import cpseg_fast
from cpseg_fast.config import Config
from cpseg_fast.data import encoded_batches
from cpseg_fast.data.coco import read_coco
from cpseg_fast.data.encoded_batches import USES_PER_VIEW, EncodedBatches
from cpseg_fast.engine.reporting.upper_bounds import get_model_advice
from cpseg_fast.engine.train import train
from cpseg_fast.engine.training.encoder_recipe import DEFAULT_ENCODER
from cpseg_fast.engine.training.recipes import resolve_available_config, resolve_config
from cpseg_fast.models import build_model
from cpseg_fast.models.encoder import FrozenEncoder, download_encoder_weights

CPU = torch.device("cpu")
TINY_ENCODER = "test_vit"
TINY_NETWORK = {"encoder": TINY_ENCODER, "stage_widths": (4, 8), "width": 8}


def make_config(**settings):
    return Config(**{"backbone": "small", "pretrained": False, **TINY_NETWORK, **settings})


@pytest.fixture
def hub(monkeypatch):
    """Replaces timm's downloads with seeded weights, or with an error while `hub["is_online"]` is false."""
    state, create_model = {"is_online": True, "downloads": 0}, timm.create_model

    def create_local_model(name, pretrained=False, **options):
        if not pretrained:
            return create_model(name, **options)
        state["downloads"] += 1
        if not state["is_online"]:
            raise OSError("network is unreachable")
        with torch.random.fork_rng():
            torch.manual_seed(123)
            return create_model(name, **options)

    monkeypatch.setattr(timm, "create_model", create_local_model)
    download_encoder_weights.cache_clear()
    yield state
    download_encoder_weights.cache_clear()


def write_photos(directory, *, side=400, length=200, is_gray=False):
    """Smooth random images, each with one square object."""
    rng, document = np.random.default_rng(0), {"categories": [{"id": 1, "name": "thing"}]}
    for index in range(4):
        image = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize((side, side))
        image.convert("L" if is_gray else "RGB").save(directory / f"{index}.jpg")
    outline = [[0, 0, length, 0, length, length, 0, length]]
    document["images"] = [{"id": index, "file_name": f"{index}.jpg"} for index in range(4)]
    document["annotations"] = [
        {"image_id": index, "category_id": 1, "segmentation": outline} for index in range(4)
    ]
    (directory / "a.json").write_text(json.dumps(document))
    return read_coco(directory, directory / "a.json")


@pytest.mark.parametrize(
    ("data", "overrides", "expected"),
    [
        ({}, {}, True),
        ({}, {"model": "condinst", "recipe": "large"}, True),
        ({"is_gray": True}, {}, True),
        ({"length": 60}, {}, True),
        ({"length": 60, "is_gray": True}, {}, False),
        ({"length": 20}, {}, False),
        ({"side": 128, "length": 64}, {}, False),
        ({}, {"minutes": 0.5}, False),
        ({}, {"encoder": ""}, False),
        ({}, {"backbone": "small"}, False),
        ({}, {"model": "extremenet"}, False),
        ({}, {"recipe": "paper"}, False),
    ],
)
def test_default_encoder_follows_data(tmp_path, data, overrides, expected):
    config = resolve_config(write_photos(tmp_path, **data), CPU, overrides)
    assert config.encoder == (DEFAULT_ENCODER if expected else "")


@pytest.mark.parametrize("recipe", ["small", "large"])
def test_offline_default_falls_back_to_small_backbone(hub, tmp_path, capsys, recipe):
    hub["is_online"] = False
    config = resolve_available_config(write_photos(tmp_path), CPU, {"recipe": recipe})
    assert (config.encoder, config.backbone, config.pretrained) == ("", "small", False)
    assert "network is unreachable" in capsys.readouterr().out


def test_explicit_encoder_errors_name_the_cause(hub, tiny, tmp_path):
    hub["is_online"] = False
    with pytest.raises(ValueError, match=f"weights of encoder {TINY_ENCODER}"):
        train(out=tmp_path, **tiny | TINY_NETWORK)
    with pytest.raises(ValueError, match=r"encoder must be a timm model.*vit_unknown"):
        train(out=tmp_path, **tiny | TINY_NETWORK | {"encoder": "vit_unknown"})
    with pytest.raises(ValueError, match="extremenet model cannot use an encoder"):
        train(out=tmp_path, model="extremenet", **tiny | TINY_NETWORK)


@pytest.mark.parametrize("encoder", [TINY_ENCODER, "test_resnet", "test_convnext"])
@pytest.mark.parametrize("strides", [(16, 32), (4, 8, 16), (8, 128)])
def test_outputs_match_locations_at_odd_size(encoder, strides):
    model = build_model(make_config(encoder=encoder, strides=strides, map_stride=2), 3).eval()
    outputs = model.outputs(torch.randn(1, 3, 37, 83))
    assert outputs.classes.shape == (1, len(outputs.points), 3)
    assert outputs.map.shape == (1, 3, 24, 48)


def test_features_equal_timm_tokens():
    encoder = FrozenEncoder(make_config(pixel_mean=(0.1, 0.2, 0.3), pixel_std=(2, 2, 2)))
    pixels = torch.rand(1, 3, 32, 48)
    features = encoder((pixels - torch.tensor([0.1, 0.2, 0.3])[:, None, None]) / 2)
    tokens = encoder.model.forward_features((pixels - 0.5) / 0.5)[:, 1:]
    torch.testing.assert_close(features.flatten(2).mT, tokens, atol=1e-4, rtol=1e-4)


def test_cached_features_match_augmented_images(shapes):
    config = make_config(scale=1.0, short_side=0, long_side=0, flips="all", gain=1.5)
    encoder = FrozenEncoder(config)
    batch = EncodedBatches(read_coco(shapes.images, shapes.val), config, encoder)[3]
    torch.testing.assert_close(batch.encoder_features, encoder(batch.images), atol=5e-3, rtol=5e-3)


def test_cache_is_bounded_and_reaches_every_image(shapes, monkeypatch):
    monkeypatch.setattr(encoded_batches, "CACHE_BYTES", 30_000)
    dataset = read_coco(shapes.images, shapes.val)
    config = make_config(scale=0.5, short_side=0, long_side=0, flips="none")
    batches, reads = EncodedBatches(dataset, config, FrozenEncoder(config)), Counter()
    read_image = batches.pool.read_usable_image
    batches.pool.read_usable_image = lambda index: reads.update([index]) or read_image(index)
    sample_count = USES_PER_VIEW * (len(dataset) + 4)
    for position in range(sample_count):
        batches._draw_view(position)
        assert (
            sum(view.sample.pixels.nbytes + view.features.nbytes for view in batches._views.values())
            <= 30_000
        )
    assert len(reads) == len(dataset)
    assert reads.total() <= sample_count / USES_PER_VIEW + 4


def test_rare_class_is_drawn_more_often(shapes):
    dataset = read_coco(shapes.images, shapes.val)
    dataset = replace(dataset, labels=(dataset.image_index == 5).long())
    config = make_config(scale=0.5, short_side=0, long_side=0, flips="none", class_balance=0.5)
    batches = EncodedBatches(dataset, config, FrozenEncoder(config))
    count = sum(bool(batches[step].labels.any()) for step in range(20))
    assert count >= 10  # uniform sampling would give at most 5


@pytest.mark.parametrize(
    "model", ["contour", *(pytest.param(name, marks=pytest.mark.deep) for name in ("polarmask", "condinst"))]
)
def test_run_is_self_contained_and_resumes_exactly(hub, tiny, tmp_path, model):
    settings = (
        tiny | TINY_NETWORK | {"model": model, "schedule": "step", "milestones": (), "encoder_views": 6}
    )
    settings["crop"] = 64  # in bfloat16, PyTorch can give NaN weight gradients for a strided 1x1 input
    expected = train(out=tmp_path / "a", steps=4, **settings).read_weights()
    train(out=tmp_path / "b", steps=2, **settings)
    pretrained = download_encoder_weights(TINY_ENCODER)
    download_encoder_weights.cache_clear()
    hub["is_online"] = False
    run = train(out=tmp_path / "b", steps=4, resume=True, **settings)
    torch.testing.assert_close(run.read_weights(), expected, atol=0, rtol=0)
    predictor = cpseg_fast.load(run)
    torch.testing.assert_close(predictor.model.get_encoder().model.state_dict(), pretrained, atol=0, rtol=0)
    assert predictor.predict(np.zeros((50, 70), np.uint8)).masks.size == (50, 70)
    assert hub["downloads"] == 1


def test_class_agnostic_map_does_not_hide_poor_contours(shapes):
    dataset = read_coco(shapes.images, shapes.val)
    (advice,) = get_model_advice(dataset, resolve_config(dataset, CPU, TINY_NETWORK))
    assert "--model condinst" in advice
