"""The work before training is bounded, and every invalid image is still named."""

import json

import numpy as np
import pycocotools.mask
import pytest
from PIL import Image

from cpseg_fast import Polygons
from cpseg_fast.data import coco_images, probing
from cpseg_fast.data.assembly import find_nonempty_masks, measure_mask_areas
from cpseg_fast.data.coco import read_coco

IMAGE_COUNT = 12


@pytest.fixture
def decode_flags(tmp_path, monkeypatch):
    """Writes a dataset that exceeds the limits, and records whether each probe decodes."""
    noise = np.random.default_rng(0).integers(0, 255, (96, 128, 3), np.uint8)
    images = [{"id": n, "file_name": f"{n}.jpg", "height": 96, "width": 128} for n in range(IMAGE_COUNT)]
    for record in images:
        Image.fromarray(noise).save(tmp_path / record["file_name"])
    annotation = {"image_id": 0, "category_id": 1, "segmentation": [[1, 1, 9, 1, 9, 9]]}
    document = {"images": images, "annotations": [annotation], "categories": [{"id": 1, "name": "cell"}]}
    (tmp_path / "coco.json").write_text(json.dumps(document))
    monkeypatch.setattr(probing, "MAX_DECODED_BYTES", 20_000)
    monkeypatch.setattr(coco_images, "MAX_PROBED_IMAGES", 3)
    decode_flags, read_header = [], probing.read_header

    def record_call(path, decode):
        decode_flags.append(decode)
        return read_header(path, decode=decode)

    monkeypatch.setattr(probing, "read_header", record_call)
    return decode_flags


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:3000])


@pytest.mark.parametrize(
    ("purpose", "counts"), [("training", [3, 0]), ("scoring", [12, 0]), ("inspection", [12, 12])]
)
def test_purpose_bounds_file_access(tmp_path, decode_flags, purpose, counts):
    assert len(read_coco(tmp_path, tmp_path / "coco.json", purpose)) == IMAGE_COUNT
    assert [len(decode_flags), sum(decode_flags)] == counts


def test_one_invalid_image_causes_all_to_be_checked(tmp_path, decode_flags):
    truncate_file(tmp_path / "4.jpg")
    truncate_file(tmp_path / "5.jpg")
    with pytest.raises(ValueError, match=r"(?s)2 of 12 images.*4\.jpg.*truncated.*5\.jpg"):
        read_coco(tmp_path, tmp_path / "coco.json", "training")


def test_unprobed_images_are_checked_when_decoded(tmp_path, decode_flags):
    truncate_file(tmp_path / "1.jpg")
    Image.new("L", (64, 48)).save(tmp_path / "2.jpg")
    exif = Image.Exif()
    exif[274] = 6  # the record has the size before this rotation
    Image.new("L", (128, 96)).save(tmp_path / "3.jpg", exif=exif)
    dataset = read_coco(tmp_path, tmp_path / "coco.json", "training")
    with pytest.raises(ValueError, match=r"1\.jpg.*truncated"):
        dataset.decode_image(1)
    with pytest.raises(ValueError, match=r"2\.jpg has size 64x48, but its annotations say 128x96"):
        dataset.decode_image(2)
    assert dataset.decode_image(3).shape == (1, 96, 128)


def test_mask_areas_equal_pycocotools_on_mixed_canvases():
    rng = np.random.default_rng(0)
    extents = rng.choice([0.5, 2, 30], (3000, 1, 2))  # many are slivers or specks
    points = rng.uniform(-5, 30, (3000, 1, 2)) + extents * rng.random((3000, 4, 2))
    segmentations, sizes = points.reshape(-1, 1, 8).tolist(), rng.integers(30, 36, (3000, 2))
    expected = [
        int(pycocotools.mask.area(pycocotools.mask.frPyObjects(segmentation, *size))[0])
        for segmentation, size in zip(segmentations, sizes.tolist(), strict=True)
    ]
    polygons = Polygons.from_coco(segmentations)
    assert measure_mask_areas(polygons, sizes).tolist() == expected
    assert find_nonempty_masks(polygons, sizes).tolist() == [area > 0 for area in expected]
