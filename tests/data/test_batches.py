import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from cpseg_fast import rasterize
from cpseg_fast.config import Config
from cpseg_fast.data.batches import Batches
from cpseg_fast.data.coco import read_coco

CONFIG = Config(scale=1, short_side=0, long_side=0, pixel_mean=(0, 0, 0), pixel_std=(1, 1, 1), flips="all")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Rectangles whose class is their color channel. One extends past its image, and one image is empty."""
    directory = tmp_path_factory.mktemp("rectangles")
    sizes = [(70, 110), (90, 50), (40, 40)]
    objects = [(0, 2, 5, 8, 45, 30), (0, 0, 60, 20, 130, 64), (0, 1, 10, 40, 30, 66), (1, 1, 8, 30, 40, 80)]
    images = [np.zeros((*size, 3), np.uint8) for size in sizes]
    document = {"categories": [{"id": i, "name": name} for i, name in enumerate("rgb")], "annotations": []}
    for image, label, x0, y0, x1, y1 in objects:
        images[image][y0:y1, x0:x1, label] = 255
        segmentation = [[x0, y0, x1, y0, x1, y1, x0, y1]]
        document["annotations"].append(
            {"image_id": image, "category_id": label, "segmentation": segmentation}
        )
    for i, pixels in enumerate(images):
        Image.fromarray(pixels).save(directory / f"{i}.png")
    document["images"] = [{"id": i, "file_name": f"{i}.png"} for i in range(len(sizes))]
    (directory / "labels.json").write_text(json.dumps(document))
    return read_coco(directory, directory / "labels.json")


@pytest.mark.parametrize(
    "settings",
    [{}, {"crop": 32}, {"crop": 64, "zoom": 1.6}, {"scale": 0.7, "zoom": 1.3}, {"scale": 2.3, "crop": 96}],
    ids=str,
)
def test_polygons_match_augmented_pixels(dataset, settings):
    batches = Batches(dataset, replace(CONFIG, **settings))
    for step in range(10):
        batch = batches[step]
        masks = torch.zeros_like(batch.images, dtype=torch.bool)
        masks[batch.image_index, batch.labels] = rasterize(batch.polygons, tuple(batch.images.shape[2:]))
        # Resampling blurs edges and corners; a shift of one pixel would still break both bounds.
        assert (batch.images[masks] > 0.15).all()
        assert (batch.images[~masks] < 0.65).all()


def test_batch_depends_only_on_step_seed_and_rank(dataset):
    config = replace(CONFIG, crop=32, zoom=1.5, gain=1.5)
    used = Batches(dataset, config)
    others = [used[step] for step in range(7)]
    fresh = Batches(dataset, config)[7]
    assert torch.equal(used[7].images, fresh.images)
    assert torch.equal(used[7].polygons.points, fresh.polygons.points)
    others += [
        Batches(dataset, replace(config, seed=1))[7],
        Batches(dataset, config, rank=1, world_size=2)[7],
    ]
    assert not any(torch.equal(other.images, fresh.images) for other in others)


def test_mostly_clipped_objects_become_crowds(dataset):
    batches = [Batches(dataset, replace(CONFIG, crop=32))[step] for step in range(20)]
    areas, crowd = torch.cat([b.polygons.areas() for b in batches]), torch.cat([b.crowd for b in batches])
    assert crowd.any()
    assert areas[crowd].max() < 0.2 * 32 * 32 / 4 <= areas[~crowd].min()
