"""Copy-paste on images in which each pixel holds its class, so that pixels can check the outlines."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast import rasterize
from cpseg_fast.config import Config
from cpseg_fast.data.augmentation import Augmenter
from cpseg_fast.data.batches import Batches, PackedBatches
from cpseg_fast.data.pasting import Paster, View
from cpseg_fast.data.torch_dataset import read_torch_dataset

HEIGHT, WIDTH = 100, 200
CONFIG = Config(scale=1.0, short_side=0, long_side=0, flips="none", paste_count=3)


def create_dataset(images):
    """`images` holds a list of (label, left, top, side) squares for each image."""
    items = []
    for squares in images:
        image, masks = torch.zeros(3, HEIGHT, WIDTH).byte(), torch.zeros(len(squares), HEIGHT, WIDTH).bool()
        for mask, (label, left, top, side) in zip(masks, squares, strict=True):
            mask[top : top + side, left : left + side] = True
            image[:, mask] = 100 * (label + 1)
        items.append((image, {"masks": masks, "labels": [square[0] for square in squares]}))
    return read_torch_dataset(items, ["first", "second"])


def paste_into_first_image(dataset, config, seed):
    """Return the annotations and the result. A feature is the maximum of its cell's pixels."""
    augmenter, rng, views = Augmenter(dataset, config), np.random.default_rng(seed), []
    for index in range(len(dataset)):
        sample = augmenter.augment_image(index, dataset.decode_image(index).float(), rng)
        views.append(View(sample, dataset, F.max_pool2d(sample.pixels, 16, ceil_mode=True)))
    original_pixels = views[0].sample.pixels.clone()
    result = Paster(augmenter).paste_objects(views[0], 2 * views[1:], rng)
    assert torch.equal(views[0].sample.pixels, original_pixels)
    return augmenter.transform_annotations([result.sample]), result


squares = st.tuples(st.integers(0, 1), st.integers(0, 160), st.integers(0, 60), st.integers(2, 40))


@settings(max_examples=25)
@given(st.lists(squares, min_size=2, max_size=4), st.sampled_from(["none", "all"]), st.integers(0, 99))
def test_pixels_features_and_outlines_agree(objects, flips, seed):
    config = Config(**vars(CONFIG) | {"flips": flips})
    annotations, result = paste_into_first_image(create_dataset([[item] for item in objects]), config, seed)
    pixels = result.sample.pixels
    masks = rasterize(annotations.polygons, pixels.shape[1:])
    assert masks.sum(0).max() == 1
    assert torch.equal((masks * 100 * (annotations.labels[:, None, None] + 1)).sum(0).float(), pixels[0])
    assert torch.equal(result.features, F.max_pool2d(pixels, 16, ceil_mode=True))


def test_classes_defined_by_position_keep_their_side():
    dataset = create_dataset([[], [(0, 20, 40, 10)], [(1, 170, 40, 10)]])
    for seed in range(5):
        annotations, _ = paste_into_first_image(dataset, CONFIG, seed)
        assert set(annotations.labels.tolist()) == {0, 1}
        assert torch.equal(annotations.polygons.boxes()[:, 0] > WIDTH / 2, annotations.labels == 1)


def test_object_that_contains_another_is_not_copied():
    dataset = create_dataset([[], [(0, 20, 20, 40), (1, 30, 30, 10)]])
    for seed in range(5):
        assert set(paste_into_first_image(dataset, CONFIG, seed)[0].labels.tolist()) == {1}


@pytest.mark.parametrize("crop", [0, 8, 64])
def test_packed_batches_have_same_copies(crop):
    dataset = create_dataset([[(0, 20, 20, 20)], [(0, 150, 60, 20)], [(1, 90, 30, 12)], []])
    config = Config(**vars(CONFIG) | {"crop": crop})
    batch, packed = Batches(dataset, config)[0], PackedBatches(dataset, config)[0].unpack()
    assert torch.equal(packed.labels[~packed.padding], batch.labels)
    torch.testing.assert_close(packed.images[..., : batch.images.shape[2], :], batch.images)
    assert crop or len(batch.labels) > 3
