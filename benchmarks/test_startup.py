"""The part of the start-up of `train` that depends on the dataset: reading it, and choosing the settings."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from cpseg_fast.data.readers import read_dataset
from cpseg_fast.engine.inference.calibration import Calibration
from cpseg_fast.engine.reporting.upper_bounds import get_model_advice
from cpseg_fast.engine.training.recipes import resolve_config

PHOTO_SIZE = (480, 640)
OBJECTS_PER_IMAGE = 10


def write_photos(directory, workloads, image_count):
    """Write a COCO file whose images are hard links to one JPEG, and return its path."""
    pixels = workloads.rng.integers(0, 255, (60, 80, 3), np.uint8)
    Image.fromarray(pixels).resize(PHOTO_SIZE[::-1]).save(directory / "photo.jpg")
    size = {"height": PHOTO_SIZE[0], "width": PHOTO_SIZE[1]}
    images = [{"id": index, "file_name": f"{index}.jpg", **size} for index in range(image_count)]
    for image in images:
        (directory / image["file_name"]).hardlink_to(directory / "photo.jpg")
    segmentations = workloads.make_segmentations(2000, PHOTO_SIZE)
    annotations = [
        {"id": index + 1, "image_id": index // OBJECTS_PER_IMAGE, "category_id": index % 80, "iscrowd": 0}
        | {"segmentation": segmentations[index % len(segmentations)]}
        for index in range(OBJECTS_PER_IMAGE * image_count)
    ]
    categories = [{"id": index, "name": str(index)} for index in range(80)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "train.json").write_text(json.dumps(document))
    return directory / "train.json"


@pytest.mark.parametrize(("image_count", "goal"), [(2000, None), (20_000, 1)])
def test_startup(run_benchmark, workloads, device, tmp_path, image_count, goal):
    if device != "cpu":
        pytest.skip("runs on the host only")
    coco = pytest.importorskip("pycocotools.coco")
    annotations = write_photos(tmp_path, workloads, image_count)

    def prepare_training():
        dataset = read_dataset(tmp_path, annotations, "training")
        config = resolve_config(dataset, torch.device("cpu"), {})
        Calibration.from_dataset(dataset, config, {})
        get_model_advice(dataset, config)
        return len(dataset.labels)

    run_benchmark(
        "training start-up",
        f"{image_count:,} photos, {OBJECTS_PER_IMAGE * image_count:,} objects",
        prepare_training,
        {"pycocotools' COCO()": lambda: len(coco.COCO(annotations).anns)},
        matches=lambda result, count: result == pytest.approx(count, rel=0.01),
        goal=goal,
        reference=False,
    )
