"""The rules that fit settings to data, on rectangles of known sizes."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from cpseg_fast.data.coco import read_coco
from cpseg_fast.data.images import compute_input_size
from cpseg_fast.engine.inference.batching import build_network_input
from cpseg_fast.engine.training.recipes import resolve_config

CPU = torch.device("cpu")


@pytest.fixture
def make_dataset(tmp_path):
    def make_dataset(*images):
        """Each image is its side, then the (width, height) of its objects."""
        document = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "thing"}]}
        for i, (side, *objects) in enumerate(images):
            Image.new("L", (side, side)).save(tmp_path / f"{i}.png")
            document["images"].append({"id": i, "file_name": f"{i}.png"})
            for w, h in objects:
                outline = [[0, 0, w, 0, w, h, 0, h]]
                document["annotations"].append({"image_id": i, "category_id": 1, "segmentation": outline})
        (tmp_path / "a.json").write_text(json.dumps(document))
        return read_coco(tmp_path, tmp_path / "a.json")

    return make_dataset


@pytest.mark.parametrize(
    ("images", "scale", "long_side"),
    [
        pytest.param([(256, (10, 10))], 2, 0, id="small objects are enlarged"),
        pytest.param([(256, (1, 1))], 4, 0, id="upscaling is limited"),
        pytest.param([(64, (40, 40))], 1, 0, id="small tiles keep their scale"),
        pytest.param([(2000, (128, 128))], 0.25, 0, id="large objects are shrunk"),
        pytest.param([(2000, (300, 2))], 1, 0, id="thin objects are not shrunk"),
        pytest.param([(640, (500, 400), (30, 30), (40, 40))], 0, 320, id="photos get a long side"),
        pytest.param(
            [(500, (25, 25)), (1000, (50, 50)), (2000, (100, 100))],
            0,
            640,
            id="mixed resolutions get a long side",
        ),
        pytest.param(
            [(500, (30, 30)), (1000, (30, 30)), (2000, (30, 30))],
            1,
            0,
            id="mixed fields of view keep their scale",
        ),
    ],
)
def test_resizing(make_dataset, images, scale, long_side):
    dataset = make_dataset(*images)
    config = resolve_config(dataset, CPU, {})
    assert (config.scale, config.long_side) == (scale, long_side)
    longest = (
        max(max(size) for size in images[0][1:])
        * compute_input_size(dataset.get_image_size(0), config)[0]
        / images[0][0]
    )
    assert longest <= min(config.crop, 2 * config.reach * config.strides[-1])


@pytest.mark.parametrize(
    ("overrides", "width"),
    [
        ({}, 48),
        ({"minutes": 5}, 48),
        ({"minutes": 10}, 64),
        ({"steps": 10_000}, 64),
        ({"model": "condinst", "minutes": 2}, 48),
        ({"model": "condinst", "minutes": 3}, 64),
        ({"model": "condinst"}, 64),
    ],
)
def test_network_width_follows_duration(make_dataset, overrides, width):
    assert resolve_config(make_dataset((256, (15, 15))), CPU, overrides).width == width


@pytest.mark.parametrize(("native", "precision"), [(True, "bfloat16"), (False, "float16")])
def test_gpu_defaults_to_pretrained_backbone_and_mixed_precision(
    make_dataset, monkeypatch, native, precision
):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native)
    config = resolve_config(make_dataset((640, (200, 200))), torch.device("cuda"), {})
    assert (config.backbone, config.pretrained, config.precision) == ("resnet50", True, precision)


def test_paper_recipe_ignores_data_and_applies_overrides(make_dataset):
    config = resolve_config(
        make_dataset((64, (5, 5))), CPU, {"recipe": "paper", "backbone": "resnet101", "minutes": 3}
    )
    assert (config.short_side, config.strides, config.learning_rate) == (768, (8, 16, 32, 64, 128), 0.002)
    assert (config.backbone, config.minutes, config.steps) == ("resnet101", 3, 0)


@pytest.mark.parametrize(
    ("backbone", "mean", "std"),
    [("resnet18", 0.485, 0.229), ("tf_efficientnetv2_s", 0.5, 0.5), ("mobilevit_s", 0.0, 1.0)],
)
def test_normalization_matches_pretrained_statistics(make_dataset, tmp_path, backbone, mean, std):
    dataset = make_dataset((64, (20, 20)))
    config = resolve_config(dataset, CPU, {"recipe": "paper", "backbone": backbone})
    assert (config.pixel_mean[0], config.pixel_std[0]) == (mean, std)

    levels = np.random.default_rng(0).integers(256, size=(16, 16)).repeat(4, 0).repeat(4, 1)
    for stored in levels.astype(np.uint8), 16 * levels.astype(np.uint16):  # the second has twelve bits
        Image.fromarray(stored).save(tmp_path / "0.png")
        config = resolve_config(dataset, CPU, {"recipe": "large", "backbone": backbone})
        red = build_network_input([dataset.decode_image(0)], (64, 64), config, CPU)[0, 0]
        expected = (0.485 - mean) / std, 0.28 / std
        assert (red.mean().item(), red.std().item()) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("recipe", ["small", "large", "paper"])
def test_only_timm_backbones_are_pretrained(make_dataset, recipe):
    dataset = make_dataset((64, (20, 20)))
    for backbone, pretrained in {"small": False, "hourglass104": False, "resnet18": True}.items():
        overrides = {"model": "extremenet", "recipe": recipe, "backbone": backbone, "pixel_std": (2, 2, 2)}
        config = resolve_config(dataset, CPU, overrides)
        assert (config.pretrained, config.pixel_std) == (pretrained, (2, 2, 2))


@pytest.mark.parametrize("backbone", ["resnet19", "resnet18.unknown", "swin_tiny_patch4_window7_224"])
def test_unsupported_backbone_raises(make_dataset, backbone):
    with pytest.raises(ValueError, match=f"backbone.*{backbone}"):
        resolve_config(make_dataset((64, (20, 20))), CPU, {"backbone": backbone})


def test_model_classes_supply_their_recipe_settings(make_dataset):
    dataset = make_dataset((64, (20, 20)))
    polarmask, condinst = (
        resolve_config(dataset, CPU, {"model": name}) for name in ("polarmask", "condinst")
    )
    assert (polarmask.offsets, polarmask.semantic, polarmask.map_stride) == (False, False, 1)
    assert (condinst.map_stride, condinst.mask_upsample) == (2, 1)
    assert resolve_config(dataset, CPU, {"model": "condinst", "recipe": "paper"}).max_detections == 100
    with pytest.raises(ValueError, match=r"model .*maskrcnn"):
        resolve_config(dataset, CPU, {"model": "maskrcnn"})
