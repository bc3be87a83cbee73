"""Label images in any layout and encoding give their objects, or an error that names the file."""

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from PIL import Image

from cpseg_fast.data.readers import read_dataset
from tests.cells import label_images
from tests.data.scenes import encode_labels, list_expected_masks, list_masks, make_scene, save_image

COLORS = np.array([[0, 0, 0], *np.random.default_rng(0).integers(1, 256, (255, 3))], np.uint8)
LABELS = make_scene(1)[1]


def write_pairs(directory, image_name, label_name, seeds=(1, 10)):
    for seed in seeds:
        pixels, labels, _ = make_scene(seed)
        save_image(directory / image_name.format(seed), pixels)
        save_image(directory / label_name.format(seed), labels.astype(np.uint8))


def read_one_file(directory, labels, name="a.png"):
    """Return the dataset of one image whose label image is `labels`."""
    save_image(directory / "images/a.png", make_scene(1)[0])
    (directory / "masks").mkdir(exist_ok=True)
    if name.endswith(".tif"):
        tifffile.imwrite(directory / "masks" / name, labels, photometric="minisblack")
    else:
        save_image(directory / "masks" / name, labels)
    return read_dataset(directory / "images", directory / "masks", "training")


def make_palette_image(indices, colors):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.asarray(colors, np.uint8).tobytes())
    return image


@pytest.mark.parametrize(
    ("image_name", "label_name", "images", "annotations"),
    [
        ("images/{}.tif", "masks/{}.tif", "images", "masks"),
        ("images/{}.tif", "masks/{}.tif", ".", "."),
        ("images/{}.tif", "masks/{}.tif", ".", "masks"),
        ("images/{}.png", "{}.png", "images", "."),
        ("{}.tif", "{}_masks.tif", ".", "."),
        ("{}_img.png", "{}_masks.png", None, "."),
        ("{}.png", "{}_cp_masks.png", ".", "."),
        ("a/well.{}.ome.tif", "b/Well.{}.labels.tif", "a", "b"),
        ("a/img_{}.png", "b/mask_{}.png", "a", "b"),
        ("a/{}.png", "b/{}_cell_bodies.png", "a", "b"),
        ("a/day{}/0.png", "b/day{}/0-GT.png", "a", "b"),
    ],
)
def test_layout_is_paired(tmp_path, image_name, label_name, images, annotations):
    write_pairs(tmp_path, image_name, label_name)
    dataset = read_dataset(images and tmp_path / images, tmp_path / annotations, "training")
    expected = sorted((str(tmp_path / image_name.format(seed)), seed) for seed in (1, 10))
    assert dataset.paths.tolist() == [path for path, _ in expected]
    assert list_masks(dataset) == list_expected_masks([seed for _, seed in expected])
    assert dataset.notes == []


def test_unpaired_files_are_named_and_cellpose_outputs_are_ignored(tmp_path):
    write_pairs(tmp_path, "{}.png", "{}_masks.png")
    for name in ("1_flows.tif", "1_cp_masks.png", "2.png", "3_masks.png"):
        save_image(tmp_path / name, make_scene(5)[0])
    dataset = read_dataset(tmp_path, tmp_path, "training")
    assert list_masks(dataset) == list_expected_masks([1, 10])
    assert [note.rpartition("/")[2] for note in dataset.notes] == ["2.png", "3_masks.png"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a/0.png", "b/0.png", "b/0_masks.png"], "both label images"),
        (["a/0.png", "b/train/0.png", "b/val/0.png"], "both label images"),
        (["a/0.png", "b/0_cells.png", "b/0_nuclei.png"], "both label images"),
        (["a/0.png", "a/0.tif", "b/0.png"], "matches both"),
        (["a/train/0.png", "b/val/0.png"], "no label image has the name"),
        (["a/0.png", "b/0_1.png"], "no label image has the name"),
    ],
)
def test_ambiguous_names_raise(tmp_path, names, message):
    for name in names:
        save_image(tmp_path / name, LABELS.astype(np.uint8))
    with pytest.raises(ValueError, match=message):
        read_dataset(tmp_path / "a", tmp_path / "b", "training")


EQUIVALENT_ENCODINGS = {
    "uint16.png": (LABELS * 9000).astype(np.uint16),
    "uint32.tif": LABELS.astype(np.uint32) * 600_000_001,
    "int64.tif": LABELS.astype(np.int64),
    "float32.tif": LABELS.astype(np.float32),
    "gray RGB.png": np.stack([LABELS] * 3, -1).astype(np.uint8),
    "RGB.png": COLORS[LABELS],
    "RGBA.png": np.dstack([COLORS[LABELS], np.full(LABELS.shape, 255, np.uint8)]),
    "transparent background.png": np.dstack([255 - COLORS[LABELS], (LABELS > 0) * np.uint8(255)]),
    "palette.png": make_palette_image(LABELS, COLORS),
    "palette of one color.png": make_palette_image(LABELS, [[9, 9, 9]] * 7),
    "reordered palette.png": make_palette_image(6 - LABELS, COLORS[6::-1]),
    "VOC void.png": make_palette_image(
        np.where(np.arange(64) == 0, 255, LABELS), [*COLORS[:255], [224, 224, 192]]
    ),
}


@pytest.mark.parametrize("name", EQUIVALENT_ENCODINGS)
def test_encoding_gives_same_objects(tmp_path, name):
    dataset = read_one_file(tmp_path, EQUIVALENT_ENCODINGS[name], f"a{name[-4:]}")
    assert (list_masks(dataset), dataset.notes) == (list_expected_masks([1]), [])


@pytest.mark.parametrize("foreground", [True, np.uint8(1), np.uint8(255), np.uint8([128, 0, 0])], ids=str)
def test_binary_mask_is_split_and_reported(tmp_path, foreground):
    dataset = read_one_file(tmp_path, np.multiply.outer(LABELS > 0, foreground))
    assert list_masks(dataset) == list_expected_masks([1])
    assert "binary" in dataset.notes[0] and dataset.notes[0].endswith("masks/a.png")


def test_single_object_of_two_parts_is_not_split_among_label_images(tmp_path):
    write_pairs(tmp_path, "images/{}.png", "masks/{}.png")
    labels = np.isin(LABELS, [1, 2]).astype(np.uint8)
    assert list_masks(read_one_file(tmp_path, labels))[-1] == encode_labels(labels)


INVALID_FILES = {
    "has size 64x48, but its label image .*masks/a.png says 32x24": (
        LABELS[::2, ::2].astype(np.uint8),
        "a.png",
    ),
    "a.jpg is a JPEG": (LABELS.astype(np.uint8), "a.jpg"),
    "a.tif has the value -1": (LABELS - 1, "a.tif"),
    "a.tif has the value 0.5": (LABELS / 4, "a.tif"),
    "a.png is in color and has no black": (255 - COLORS[LABELS], "a.png"),
    "a.png is in color, and #.* covers 2 separate": (COLORS[np.minimum(LABELS, 5)], "a.png"),
    "a.png is in color, and most": (Image.fromarray(COLORS[LABELS]).rotate(5, Image.BILINEAR), "a.png"),
    "a.png is binary and seems inverted": (LABELS == 0, "a.png"),
    "must be 0, but in .*a.png": ((LABELS + 1).astype(np.uint8), "a.png"),
    "a.png: they seem to be classes": (((LABELS + 2) // 3).astype(np.uint8), "a.png"),
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_invalid_label_image_error_names_file(tmp_path, message):
    with pytest.raises(ValueError, match=message):
        read_one_file(tmp_path, *INVALID_FILES[message])


@settings(max_examples=15, deadline=None, derandomize=True)
@given(labels=label_images(max_side=16))
def test_arbitrary_labels_round_trip(tmp_path_factory, labels):
    directory = tmp_path_factory.mktemp("labels")
    write_pairs(directory, "{}.png", "{}_masks.png")  # so that the file is not the majority
    labels = np.pad(labels, ((0, 1), (0, 2)))
    labels[-1, -2:] = 8, 9  # so that it is not binary
    save_image(directory / "z.png", np.zeros(labels.shape, np.uint8))
    save_image(directory / "z_masks.png", labels.astype(np.uint8))
    assert list_masks(read_dataset(None, directory, "training"))[-1] == encode_labels(labels)
