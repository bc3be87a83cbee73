"""YOLO datasets in the layouts that export tools write give the same objects."""

import pytest

from cpseg_fast.data.readers import read_dataset
from tests.data.scenes import list_expected_masks, list_masks, make_scene, save_image, write_yolo_image

SPLIT_FIRST = ("{split}/images/{seed}.png", "{split}/labels/{seed}.txt")
SPLIT_LAST = ("images/{split}/{seed}.png", "labels/{split}/{seed}.txt")
ONE_DIRECTORY = ("{split}/{seed}.png", "{split}/{seed}.txt")
STANDARD_YAML = "train: train/images\nval: val/images\nnames: [cell]"
SEEDS = {"train": [1, 2], "val": [3]}


def write_dataset(directory, text=STANDARD_YAML, layout=SPLIT_FIRST, seeds=SEEDS):
    for split in seeds:
        for seed in seeds[split]:
            write_yolo_image(*(directory / name.format(split=split, seed=seed) for name in layout), seed)
    (directory / "data.yaml").write_text(text, "utf-8")
    return directory / "data.yaml"


def assert_splits_are_read(path, images=None):
    for purpose, split in (("training", "train"), ("scoring", "val")):
        dataset = read_dataset(images, path, purpose)
        assert list_masks(dataset) == list_expected_masks(SEEDS[split])
        assert (dataset.classes, dataset.category_ids, dataset.notes) == (["cell"], [1], [])


@pytest.mark.parametrize(
    ("text", "layout"),
    [
        (
            "train: ../train/images\nval: ../val/images\ntest: ../test/images\nnc: 1\nnames: [cell]",
            SPLIT_FIRST,
        ),
        ("path: tools\ntrain: images/train\nval: images/val\ntest:\nnames:\n  0: cell", SPLIT_LAST),
        (
            "path: /content/moved\ntrain: images/train\nvalidation: [images/val]\nnames: {'0': cell}",
            SPLIT_LAST,
        ),
        ("train: /content/a/train/images\nval: C:\\a\\val\\images\\\nnames: [cell]", SPLIT_FIRST),
        ("\ufeffpath: null\r\ntrain: [train/1.png, train/2.png]\r\nval: val\r\nnames: [cell]", ONE_DIRECTORY),
        (STANDARD_YAML, ("{split}/images/deep/É{seed}.PNG", "{split}/labels/deep/é{seed}.txt")),
    ],
)
def test_layout_is_read(tmp_path, text, layout):
    assert_splits_are_read(write_dataset(tmp_path / "tools", text, layout))


def test_path_key_names_another_directory(tmp_path):
    write_dataset(tmp_path / "datasets/tools")
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/tools.yml").write_text(f"path: ../datasets/tools\n{STANDARD_YAML}")
    assert_splits_are_read(tmp_path / "configs/tools.yml")


def test_roboflow_export_ignores_dataset_in_parent_directory(tmp_path):
    write_dataset(tmp_path, seeds={"train": [7], "val": [8]})
    text = "train: ../train/images\nval: ../val/images\nnames: [cell]\nroboflow: {version: 4}"
    assert_splits_are_read(write_dataset(tmp_path / "export", text))


@pytest.mark.parametrize("prefix", ["./", "", "data/", "/home/me/tools/"])
def test_list_file_is_read(tmp_path, prefix):
    path = write_dataset(tmp_path, "train: train.txt\nval: val.txt\nnames: [cell]", SPLIT_LAST)
    for split, seeds in SEEDS.items():
        (tmp_path / f"{split}.txt").write_text(
            "".join(f"{prefix}images/{split}/{n}.png\r\n\n" for n in seeds)
        )
    assert_splits_are_read(path)
    (tmp_path / "val.txt").write_text(f"{prefix}images/val/1.png")  # only train has an image of that name
    with pytest.raises(ValueError, match=r"val\.txt lists 1 missing images: .*val/1\.png"):
        read_dataset(None, path, "scoring")


def test_images_argument_is_root_parent_or_other_split(tmp_path):
    text = "train: images/train\nval: images/val\nnames: [cell]"
    path = write_dataset(tmp_path / "data", text, SPLIT_LAST, SEEDS | {"test": [4]})
    assert_splits_are_read(path, tmp_path / "data/images")
    assert list_masks(read_dataset(tmp_path / "data/images/test", path, "scoring")) == list_expected_masks(
        [4]
    )
    assert_splits_are_read(path.rename(tmp_path / "moved.yaml"), tmp_path / "data")
    (tmp_path / "moved.yaml").write_text("train: images/train\nval: images/gone\nnames: [cell]")
    with pytest.raises(ValueError, match="val names images/gone"):
        read_dataset(tmp_path / "data", tmp_path / "moved.yaml", "scoring")


def test_download_key_is_not_executed(tmp_path):
    marker = tmp_path / "executed"
    tag = f"x: !!python/object/apply:builtins.open ['{marker}', w]"
    path = write_dataset(tmp_path, f"train: gone\nnames: [a]\ndownload: open('{marker}', 'w')\n{tag}")
    with pytest.raises(ValueError, match="train names gone"):
        read_dataset(None, path, "training")
    assert not marker.exists()


@pytest.mark.parametrize(
    ("names", "classes", "category_ids"),
    [
        ("names: [no, 007, 1.10, null, 细胞]", ["no", "007", "1.10", "null", "细胞"], [1, 2, 3, 4, 5]),
        ("names: {10: c, 0: a, 2: b, 3: a}", ["a", "b", "c"], [1, 3, 11]),
        ("nc: 2", ["class_0", "class_1"], [1, 2]),
    ],
)
def test_class_names_stay_text(tmp_path, names, classes, category_ids):
    dataset = read_dataset(None, write_dataset(tmp_path, f"train: train/images\n{names}"), "training")
    assert (dataset.classes, dataset.category_ids) == (classes, category_ids)


def test_label_file_spelling_does_not_matter(tmp_path):
    path = write_dataset(tmp_path)
    label_path = tmp_path / "train/labels/1.txt"
    text = label_path.read_text().replace("\n0 ", "\n\n  0.0\t").replace("\n", " \r\n")
    label_path.write_text(text.rstrip(), "utf-8-sig")
    assert_splits_are_read(path)


def test_background_images_and_unused_labels_are_reported(tmp_path):
    path = write_dataset(tmp_path)
    for name in ("8", "9"):
        save_image(tmp_path / f"train/images/{name}.png", make_scene(0)[0])
    (tmp_path / "train/labels/9.txt").touch()
    (tmp_path / "train/labels/orphan.txt").touch()
    with (tmp_path / "train/labels/2.txt").open("a") as file:
        file.write("0 0.1 0.1 0.2 0.1 0.3 0.1")
    dataset = read_dataset(None, path, "training")
    assert list_masks(dataset) == [*list_expected_masks([1, 2]), [], []]
    assert [note.rpartition("/")[2] for note in dataset.notes] == ["8.png", "orphan.txt", "2.txt:7"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0 0.5 0.5 0.2 0.2", "holds a box"),
        ("0 0.1 0.1 0.5 0.1 0.5 0.5 0.93", "7 values"),
        ("0", "0 values"),
        ("1 0.1 0.1 0.5 0.1 0.5 0.5", "class index 1"),
        ("0.5 0.1 0.1 0.5 0.1 0.5 0.5", "class index 0.5"),
        ("0 3 3 30 3 30 30", "from 3 to 30"),
        ("0 nan 0.1 0.5 0.1 0.5 0.5", "nan"),
        ("0 0,1 0,1 0,5 0,1 0,5 0,5", "numbers separated by spaces"),
    ],
)
def test_invalid_row_error_names_file_and_line(tmp_path, row, message):
    path = write_dataset(tmp_path)
    with (tmp_path / "train/labels/2.txt").open("a") as file:
        file.write(row)
    with pytest.raises(ValueError, match=rf"line 7 of .*labels/2\.txt .*{message}"):
        read_dataset(None, path, "training")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("names: [a", "not valid YAML"),
        ("", "not a YOLO dataset file"),
        ("names: [a]", "train must name"),
        ("train: train/images", "names must be"),
        (f"{STANDARD_YAML}\nnc: 2", "nc is 2"),
        (f"{STANDARD_YAML}\nkpt_shape: [17, 3]", "pose"),
        ("train: train/labels\nnames: [a]", "has no images"),
    ],
)
def test_invalid_yaml_error_names_file(tmp_path, text, message):
    with pytest.raises(ValueError, match=rf"data\.yaml: .*{message}"):
        read_dataset(None, write_dataset(tmp_path, text), "training")


def test_missing_label_directory_raises(tmp_path):
    path = write_dataset(tmp_path)
    (tmp_path / "train/labels").rename(tmp_path / "train/annotations")
    with pytest.raises(ValueError, match=r"no image has a label file: expected .*train/labels/1\.txt"):
        read_dataset(None, path, "training")
