from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cpseg_fast.config import Config
from cpseg_fast.data import pool
from cpseg_fast.data.dataset import Dataset

SIDE = 16


class FakeDataset:
    """Every pixel equals its image's index. `decoded` records the images that were read."""

    compute_input_sizes = Dataset.compute_input_sizes

    def __init__(self, count, unreadable=()):
        self.unreadable = unreadable
        self.sizes, self.decoded = np.full((count, 2), SIDE), []

    def __len__(self):
        return len(self.sizes)

    def get_image_size(self, image):
        return SIDE, SIDE

    def decode_image(self, image):
        if image in self.unreadable:
            raise ValueError(f"cannot read the image {image}.png")
        self.decoded.append(image)
        return torch.full((3, SIDE, SIDE), image, dtype=torch.uint16)


def draw_images(count, capacity, crop, steps, batch_size=4, rank=0, world_size=1, worker_count=0):
    """Return the sampled and the decoded image indices of a process that can cache `capacity` images."""
    dataset, images = FakeDataset(count), []
    config = Config(scale=1, short_side=0, long_side=0, seed=0, crop=crop, batch_size=batch_size)
    with patch.object(pool, "CACHE_BYTES", (4 if worker_count else 1) * capacity * 12 * SIDE**2):
        image_pool = pool.ImagePool(dataset, config, rank, world_size, worker_count)
    for step in steps:
        for i in range(batch_size):
            image, pixels = image_pool.get_image(step, i)
            assert round(65535 * pixels[0, 0, 0].item()) == image
            images.append(image)
    return images, dataset.decoded


def test_cached_images_are_decoded_once_and_shuffled_by_epoch():
    images, decoded = draw_images(count=12, capacity=12, crop=2, steps=range(6))
    assert sorted(images[:12]) == sorted(images[12:]) == sorted(decoded) == list(range(12))
    assert images[:12] != images[12:]


def test_unreadable_image_is_reported_once_and_replaced(capsys):
    image_pool = pool.ImagePool(FakeDataset(4, unreadable=[3]), Config(batch_size=4), 0, 1, 0)
    images = [image_pool.get_image(step, i)[0] for step in range(3) for i in range(4)]
    assert Counter(images) == {0: 6, 1: 3, 2: 3}
    assert capsys.readouterr().err.count("3.png") == 1
    with pytest.raises(ValueError, match="4 training images in a row cannot be used"):
        pool.ImagePool(FakeDataset(4, unreadable=range(4)), Config(), 0, 1, 0).get_image(0, 0)


def test_uncropped_images_are_not_repeated():
    for crop in (0, SIDE):
        assert sorted(draw_images(count=12, capacity=3, crop=crop, steps=range(3))[0]) == list(range(12))


@given(st.integers(1, 12), st.sampled_from([2, 4]), st.integers(1, 8))
def test_large_image_yields_many_crops_per_decode(capacity, crop, batch_size):
    images, decoded = draw_images(1000, capacity, crop, range(100), batch_size)
    crops = (SIDE // crop) ** 2 // 4
    assert len(decoded) == len(set(decoded)) <= len(images) / crops + capacity
    assert max(Counter(images).values()) <= crops
    assert all(len(set(images[i : i + capacity])) == capacity for i in range(len(images) - capacity))
    assert (
        draw_images(1000, capacity, crop, range(37, 100), batch_size)[0] == images[37 * batch_size :]
    )  # as after a resume


def test_ranks_and_workers_decode_different_images():
    decoded_by_worker = [
        draw_images(1000, 5, 2, range(worker, 90, 3), rank=rank, world_size=2, worker_count=3)[1]
        for rank in range(2)
        for worker in range(3)
    ]
    assert (
        len({image for decoded in decoded_by_worker for image in decoded})
        == sum(map(len, decoded_by_worker))
        < 6 * (120 / 16 + 5)
    )
