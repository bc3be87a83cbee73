"""Default augmentation and resizing keep every object's class."""

import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from cpseg_fast.config import Config
from cpseg_fast.data.augmentation import Augmenter
from cpseg_fast.data.coco import read_coco
from cpseg_fast.engine.training.recipes import resolve_config

CPU = torch.device("cpu")
SQUARE = [(-1, -1), (1, -1), (1, 1), (-1, 1)]
LEFT, RIGHT, UP = [(-1, 0), (1, -1), (1, 1)], [(1, 0), (-1, -1), (-1, 1)], [(0, -1), (-1, 1), (1, 1)]


def write_dataset(directory, draw_object, side=128, image_count=6):
    """`draw_object(rng, index)` returns the label, outline, radius and brightness of one of 16 objects."""
    rng, images, annotations = np.random.default_rng(0), [], []
    for image_id in range(image_count):
        image = Image.fromarray(rng.integers(0, 20, (side, side), np.uint8))
        for index in range(16):
            label, outline, radius, brightness = draw_object(rng, index)
            points = ((np.array(divmod(index, 4)) + 0.5) * side / 4 + radius * np.array(outline)).ravel()
            ImageDraw.Draw(image).polygon(points.tolist(), fill=int(brightness))
            annotations.append(
                {"image_id": image_id, "category_id": int(label), "segmentation": [(points + 0.5).tolist()]}
            )
        image.save(directory / f"{image_id}.bmp")
        images.append({"id": image_id, "file_name": f"{image_id}.bmp"})
    categories = [{"id": label, "name": str(label)} for label in (0, 1)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "a.json").write_text(json.dumps(document))
    return read_coco(directory, directory / "a.json")


@pytest.mark.parametrize(
    "draw_object",
    [
        pytest.param(lambda rng, i: (i % 2, [LEFT, RIGHT][i % 2], 10, 200), id="orientation"),
        pytest.param(lambda rng, i: (i % 2, SQUARE, 8 + 3 * (i % 2), 200), id="size"),
        pytest.param(lambda rng, i: (i % 2, SQUARE, 10, 120 + 80 * (i % 2)), id="brightness"),
    ],
)
def test_property_that_separates_classes_is_not_augmented(tmp_path, draw_object):
    config = resolve_config(write_dataset(tmp_path, draw_object), CPU, {})
    assert config.flips == "none" or draw_object(None, 0)[1] == SQUARE  # a square has no orientation
    assert config.zoom == 1
    assert config.gain < 1.05


def test_classes_of_different_shapes_are_flipped(tmp_path):
    dataset = write_dataset(tmp_path, lambda rng, i: (i % 2, [SQUARE, UP][i % 2], 10, 200))
    assert resolve_config(dataset, CPU, {}).flips == "horizontal"


@pytest.mark.parametrize(
    ("outlines", "flips"), [([LEFT], "none"), ([UP], "horizontal"), ([LEFT, RIGHT], "horizontal")]
)
def test_single_class_gets_only_its_own_symmetries(tmp_path, outlines, flips):
    dataset = write_dataset(tmp_path, lambda rng, i: (0, outlines[i % len(outlines)], 10, 200))
    config = resolve_config(dataset, CPU, {})
    assert (config.flips, config.zoom) == (flips, 1)
    assert config.gain < 1.05


def test_varied_isotropic_class_gets_every_augmentation(tmp_path):
    def draw_object(rng, index):
        angles = rng.uniform(0, 6.3) + np.array([0, 2.1, 4.2])
        return 0, np.c_[np.cos(angles), np.sin(angles)], rng.uniform(4, 15), rng.choice([40, 250])

    config = resolve_config(write_dataset(tmp_path, draw_object), CPU, {})
    assert config.flips == "all"
    assert min(config.zoom, config.gain) > 1.3


@pytest.mark.parametrize("radius", [2, 8, 20])
def test_rare_small_class_stays_detectable(tmp_path, radius):
    dataset = write_dataset(
        tmp_path, lambda rng, i: (i == 0, SQUARE, radius if i == 0 else 160, 200), side=1600, image_count=1
    )
    assert 2 * radius * resolve_config(dataset, CPU, {}).scale >= min(10, max(6, 2 * radius))


def test_crops_favor_rare_class(tmp_path):
    dataset = write_dataset(tmp_path, lambda rng, i: (i == 0, SQUARE, 5, 200), side=512, image_count=1)
    counts = []
    for balance in (0, 1):
        augmenter = Augmenter(dataset, Config(scale=1, crop=32, class_balance=balance))
        rng, pixels = np.random.default_rng(0), torch.zeros(1, 512, 512)
        counts.append(sum(0 in augmenter.augment_image(0, pixels, rng).object_indices for _ in range(400)))
    assert counts[0] < 25
    assert counts[1] > 75
