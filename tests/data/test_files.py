"""A `file_name` resolves to the image that it denotes, or not at all."""

import json
import os

import pytest
from PIL import Image

from cpseg_fast.data.coco import read_coco
from cpseg_fast.data.files import ImageDirectory
from cpseg_fast.data.formats import list_images
from cpseg_fast.engine.train import train


def write_files(directory, names):
    """Write a file with distinct content for each of `names`."""
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)


@pytest.mark.parametrize(
    ("name", "root", "files"),
    [
        ("val/0.png", "train", ["train/0.png", "val/0.png"]),
        ("day2/0.png", "day1", ["day1/0.png"]),
        ("day2\\0.png", ".", ["day1/0.png"]),
        ("day2/images/0.png", "day1/images", ["day1/images/0.png"]),
        ("images/0.png", "day1", ["day1/0.png", "labels/images/0.png"]),
        ("../day2/0.png", "day1", ["day1/0.png", "day2/0.png"]),
        ("{tmp_path}/a/day2/0.png", "b/day1", ["b/day1/0.png", "a/day2/0.png"]),
        ("/home/me/day2/0.png", ".", ["day1/0.png", "day2/1.png"]),
        ("D:\\cells\\val2017\\0.png", "train2017", ["train2017/0.png"]),
        ("/mnt/valid/images/0.png", ".", ["train/images/0.png"]),
    ],
)
def test_same_name_in_another_directory_raises(tmp_path, name, root, files):
    write_files(tmp_path, files)
    directory = ImageDirectory(tmp_path / root, tmp_path / "labels")
    with pytest.raises(ValueError, match="has the same name"):
        directory.find_file(name.format(tmp_path=tmp_path))


@pytest.mark.parametrize(
    ("name", "root", "file"),
    [
        ("val/0.png", "val", "val/0.png"),
        ("val/0.png", "val/images", "val/images/0.png"),
        ("./JPEGImages/0.png", "photos", "photos/0.png"),
        ("images/3/0.png", "export", "export/images/0.png"),
        ("../../label-studio/media/upload/3/0.png", "export", "export/images/0.png"),
        ("http://localhost:8080/data/upload/3/0.png", "train", "train/0.png"),
        ("/home/me/valid/0.png", "val", "val/0.png"),
    ],
)
def test_relocated_file_resolves(tmp_path, name, root, file):
    write_files(tmp_path, [file])
    assert ImageDirectory(tmp_path / root, tmp_path).find_file(name) == str(tmp_path / file)


def test_copy_of_existing_original_resolves(tmp_path):
    write_files(tmp_path, ["upload/3/0.png"])
    (tmp_path / "export").mkdir()
    (tmp_path / "export/0.png").write_text("upload/3/0.png")
    directory = ImageDirectory(tmp_path / "export", tmp_path / "export")
    assert directory.find_file("../upload/3/0.png") == str(tmp_path / "export/0.png")


def test_validation_labels_on_training_images_raise(tmp_path):
    for split, x in (("train", 2), ("val", 12)):
        (tmp_path / split).mkdir()
        Image.new("L", (32, 32), x).save(tmp_path / split / "0.png")
        document = {
            "images": [{"id": 1, "file_name": "0.png"}],
            "categories": [{"id": 1, "name": "cell"}],
            "annotations": [{"image_id": 1, "category_id": 1, "segmentation": [[x, 2, 30, 2, 30, 30]]}],
        }
        (tmp_path / split / "coco.json").write_text(json.dumps(document))
    images, validation = tmp_path / "train", tmp_path / "val/coco.json"
    with pytest.raises(ValueError, match=r"training image .*0\.png.*--val-images"):
        train(images, images / "coco.json", tmp_path / "run", val_annotations=validation, steps=1)
    assert f"and not {tmp_path / 'val/0.png'}" in read_coco(images, validation).format_summary()


def test_listing_has_every_readable_format_and_names_other_files(tmp_path):
    formats = {"a.jfif": "JPEG", "b.AVIF": "AVIF", "c.jp2": "JPEG2000", "d": "PNG", "e.dat": "TIFF"}
    for name, image_format in formats.items():
        Image.new("RGB", (16, 16)).save(tmp_path / name, image_format)
    skipped_names = ["f.heic", "g.txt", ".h.png", "i.overlay.png", "j.h5"]
    write_files(tmp_path, ["corrupt.png", *skipped_names])
    os.mkfifo(tmp_path / "pipe")
    images, notes = list_images(tmp_path, output_suffix=".overlay.png")
    assert [path.name for path in images] == sorted([*formats, "corrupt.png"])
    assert sorted(note.rpartition("/")[2] for note in notes) == sorted([*skipped_names, "pipe"])
