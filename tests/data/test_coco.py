"""The COCO variants that annotation tools export give the same dataset as a standard file."""

import copy
import json
import sys
import unicodedata

import numpy as np
import pycocotools.mask
import pytest
import torch
from PIL import Image

from cpseg_fast import RLE
from cpseg_fast.data import coco, coco_json
from cpseg_fast.data.coco import read_coco
from tests.data.pixels import convert_to_rgb

HEIGHT, WIDTH = 24, 32
TRIANGLE, SQUARE = [2.5, 3, 20.2, 4, 9, 18.7], [22, 10, 30, 10, 30, 20, 22, 20]
STANDARD_DOCUMENT = {
    "info": {},
    "images": [{"id": i, "file_name": f"{i}.png", "height": HEIGHT, "width": WIDTH} for i in (1, 2)],
    "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}, {"id": 3, "name": "eel"}],
    "annotations": [
        {"id": n, "image_id": image, "category_id": category, "segmentation": [part], "iscrowd": 0}
        | {"area": 80, "bbox": [2, 3, 10, 8]}
        for n, (image, category, part) in enumerate([(1, 1, TRIANGLE), (1, 2, SQUARE), (2, 3, SQUARE)], 1)
    ],
}


def make_compressed_rle(part):
    rle = pycocotools.mask.frPyObjects([part], HEIGHT, WIDTH)[0]
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def make_uncompressed_rle(part):
    pixels = RLE.from_coco([make_compressed_rle(part)]).decode()[0].numpy().ravel("F").astype(int)
    changes = np.flatnonzero(np.diff(pixels, prepend=0, append=2))
    return {"size": [HEIGHT, WIDTH], "counts": np.diff(changes, prepend=0).tolist()}


EXPECTED = [
    [("cat", make_compressed_rle(TRIANGLE), False), ("dog", make_compressed_rle(SQUARE), False)],
    [("eel", make_compressed_rle(SQUARE), False)],
]


def list_contents(dataset):
    return [
        [
            (dataset.classes[label], mask, bool(crowd))
            for label, mask, crowd in zip(
                dataset.labels[dataset.get_object_range(i)],
                dataset.rasterize_masks(i).to_coco(),
                dataset.crowd[dataset.get_object_range(i)],
                strict=True,
            )
        ]
        for i in range(len(dataset))
    ]


@pytest.fixture
def document():
    return copy.deepcopy(STANDARD_DOCUMENT)


@pytest.fixture
def images(tmp_path):
    directory = tmp_path / "images"
    directory.mkdir()
    for i in (1, 2):
        Image.new("RGB", (WIDTH, HEIGHT), (i, i, i)).save(directory / f"{i}.png")
    return directory


@pytest.fixture
def read_dataset(images, document):
    def read_dataset(encoding="utf-8"):
        path = images.parent / "labels.json"
        path.write_text(json.dumps(document, ensure_ascii=False), encoding)
        return read_coco(images, path)

    return read_dataset


def apply_to_entries(key, change):
    return lambda document: [change(entry) for entry in document[key]]


def remove_keys(key, *names):
    return apply_to_entries(key, lambda entry: [entry.pop(name) for name in names])


def mix_encodings(document):
    document["annotations"][0]["segmentation"] = make_compressed_rle(TRIANGLE)
    document["annotations"][1]["segmentation"] = make_uncompressed_rle(SQUARE)


def use_sparse_category_ids(document):
    for category, annotation, category_id in zip(
        document["categories"], document["annotations"], (0, 7, 1000), strict=True
    ):
        category["id"] = annotation["category_id"] = category_id


def replace_square(segmentation):
    return lambda document: document["annotations"][1].update(segmentation=segmentation)


LEFT_HALF, RIGHT_HALF = [22, 10, 27, 10, 27, 20, 22, 20], [25, 10, 30, 10, 30, 20, 25, 20]
SQUARE_POINTS = np.reshape(SQUARE, (4, 2)).tolist()

EQUIVALENT_VARIANTS = {
    "RLE in a list": replace_square([make_compressed_rle(SQUARE)]),
    "uncompressed RLE in nested lists": replace_square([[make_uncompressed_rle(SQUARE)]]),
    "overlapping RLEs": replace_square([make_compressed_rle(LEFT_HALF), make_uncompressed_rle(RIGHT_HALF)]),
    "polygon and RLE": replace_square([LEFT_HALF, make_compressed_rle(RIGHT_HALF)]),
    "polygon in nested lists": replace_square([[SQUARE]]),
    "point list": replace_square(SQUARE_POINTS),
    "list of point lists": replace_square([SQUARE_POINTS]),
    "point objects": replace_square([{"x": x, "y": y} for x, y in SQUARE_POINTS]),
    "standard": lambda d: None,
    "mixed encodings": mix_encodings,
    "category ids 0, 7, 1000": use_sparse_category_ids,
    "categories in another order": lambda d: d["categories"].reverse(),
    "Roboflow's category 0": lambda d: d["categories"].insert(0, {"id": 0, "name": "dog"}),
    "VIA's repeated categories": lambda d: d.update(categories=d["categories"] * 3),
    "VIA's string image_id": apply_to_entries("annotations", lambda a: a.update(image_id=str(a["image_id"]))),
    "VIA's flat polygon": apply_to_entries(
        "annotations", lambda a: a.update(segmentation=a["segmentation"][0])
    ),
    "float ids": apply_to_entries("annotations", lambda a: a.update(category_id=float(a["category_id"]))),
    "annotation ids all 0": apply_to_entries("annotations", lambda a: a.update(id=0)),
    "no annotation ids": remove_keys("annotations", "id"),
    "images interleaved": lambda d: d["annotations"].insert(0, d["annotations"].pop()),
    "no info": lambda d: d.pop("info"),
    "no iscrowd, area or bbox": remove_keys("annotations", "iscrowd", "area", "bbox"),
    "wrong area and bbox": apply_to_entries(
        "annotations", lambda a: a.update(area=float("inf"), bbox=[-1, 9e9, 0, 0])
    ),
    "no sizes": remove_keys("images", "height", "width"),
    "sizes as text": apply_to_entries("images", lambda i: i.update(height=str(HEIGHT), width=str(WIDTH))),
}


@pytest.mark.parametrize("change", EQUIVALENT_VARIANTS.values(), ids=EQUIVALENT_VARIANTS)
def test_equivalent_variant_gives_same_dataset(read_dataset, document, change):
    change(document)
    dataset = read_dataset()
    assert list_contents(dataset) == EXPECTED
    assert dataset.classes == ["cat", "dog", "eel"]
    assert dataset.notes == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks(read_dataset, encoding):
    assert list_contents(read_dataset(encoding)) == EXPECTED


@pytest.mark.parametrize("has_msgspec", [True, False])
def test_chunks_and_decoder_do_not_matter(read_dataset, document, monkeypatch, has_msgspec):
    monkeypatch.setattr(coco, "CHUNK_SIZE", 2)
    if not has_msgspec:
        monkeypatch.setitem(sys.modules, "msgspec", None)
    mix_encodings(document)
    document["annotations"].insert(1, {"id": 77, "image_id": 1, "category_id": 1})
    document["annotations"].insert(0, {"id": 78, "image_id": 9, "category_id": 1, "segmentation": [SQUARE]})
    dataset = read_dataset()
    assert list_contents(dataset) == EXPECTED
    assert [note[-2:] for note in dataset.notes] == ["78", "77"]


def test_duplicate_class_keeps_used_category_id(read_dataset, document):
    document["categories"].insert(0, {"id": 0, "name": "dog"})
    assert read_dataset().category_ids == [1, 2, 3]


def test_crowd_in_class_with_objects_stays_crowd(read_dataset, document):
    document["annotations"][1] |= {"category_id": 1, "iscrowd": 1}
    dataset = read_dataset()
    assert dataset.crowd.tolist() == [False, True, False]
    assert "1 crowd" in dataset.format_summary()


def test_crowd_only_class_becomes_ordinary(read_dataset, document):
    document["annotations"][1] |= {"iscrowd": 1, "segmentation": make_uncompressed_rle(SQUARE)}
    dataset = read_dataset()
    assert list_contents(dataset) == EXPECTED
    assert "ordinary objects: dog" in dataset.format_summary()


@pytest.mark.parametrize(
    "segmentation",
    [None, [], [[]], [[1, 2]], [[1, 2, 3, 4]], [[90, 90, 99, 90, 99, 99]], [[1, 1, 5, 1, 9, 1]]],
    ids=str,
)
def test_annotation_without_pixels_is_reported_and_skipped(read_dataset, document, segmentation):
    document["annotations"].insert(
        1, {"id": 77, "image_id": 1, "category_id": 1, "segmentation": segmentation}
    )
    dataset = read_dataset()
    assert list_contents(dataset) == EXPECTED
    assert "left out" in dataset.format_summary()
    assert "77" in dataset.format_summary()


def test_short_part_is_reported_and_removed(read_dataset, document):
    document["annotations"][2]["segmentation"].insert(0, [1, 2, 3, 4])
    dataset = read_dataset()
    assert list_contents(dataset) == EXPECTED
    assert dataset.notes[0].endswith("ids 3")


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("day 1/été.png", "day 1/été.png"),
        ("day 1/été.png", unicodedata.normalize("NFD", "day 1/été.png")),
        ("day 1\\a.png", "day 1/a.png"),
        ("a.png", "deep/down/a.png"),
        ("images/a.png", "a.png"),
        ("a.png", "a.PNG"),
        ("/data/upload/a%20b.png", "a b.png"),
        ("..\\..\\label-studio\\media\\upload\\1\\a.png", "a.png"),
        ("C:\\Users\\me\\a.png", "export/a.png"),
    ],
)
def test_file_name_resolves_under_directory(read_dataset, document, images, name, file):
    (images / file).parent.mkdir(parents=True, exist_ok=True)
    (images / "1.png").rename(images / file)
    document["images"][0]["file_name"] = name
    assert read_dataset().paths[0] == str(images / file)


def test_longest_suffix_wins_and_tie_raises(read_dataset, document, images):
    for directory in ("left", "right"):
        (images / directory).mkdir()
        Image.new("L", (WIDTH, HEIGHT)).save(images / directory / "a.png")
    document["images"][0]["file_name"] = "D:\\right\\a.png"
    assert read_dataset().paths[0] == str(images / "right/a.png")
    document["images"][0]["file_name"] = "a.png"
    with pytest.raises(ValueError, match=r"left/a\.png and .*right/a\.png match equally"):
        read_dataset()


def test_file_outside_directory_is_not_used(read_dataset, document, images):
    (images / "1.png").rename(images.parent / "1.png")
    document["images"][0]["file_name"] = "../1.png"
    with pytest.raises(ValueError, match="is missing"):
        read_dataset()


def test_missing_file_does_not_resolve_to_same_name(read_dataset, document):
    document["images"][1]["file_name"] = "/other/1.png"
    with pytest.raises(ValueError, match="one is missing"):
        read_dataset()


@pytest.mark.parametrize(
    ("recorded", "is_rotated"), [((HEIGHT, WIDTH), False), ((WIDTH, HEIGHT), True), ((None, None), True)]
)
def test_recorded_size_selects_exif_rotation(read_dataset, document, images, recorded, is_rotated):
    stored = np.zeros((HEIGHT, WIDTH), np.uint8)
    stored[:8, :16] = 255
    exif = Image.Exif()
    exif[274] = 6  # displayed rotated 90 degrees clockwise
    Image.fromarray(stored).save(images / "a.JPG", exif=exif, quality=100)
    document["images"][0] |= {"file_name": "a.JPG", "height": recorded[0], "width": recorded[1]}
    dataset, expected = read_dataset(), np.rot90(stored, -1) if is_rotated else stored
    assert dataset.get_image_size(0) == expected.shape
    assert torch.equal(convert_to_rgb(dataset.decode_image(0))[0] > 0.5, torch.from_numpy(expected > 0))


def test_all_invalid_images_are_reported_together(read_dataset, document, images):
    noise = np.random.default_rng(0).integers(0, 255, (240, 320, 3), np.uint8)
    Image.fromarray(noise).save(images / "cut.jpg")
    (images / "cut.jpg").write_bytes((images / "cut.jpg").read_bytes()[:9000])
    (images / "text.png").write_text("<html>")
    document["images"][0]["width"] = 99
    document["images"] += [{"id": name, "file_name": name} for name in ("cut.jpg", "text.png", "gone.png")]
    with pytest.raises(ValueError, match="4 of 5 images") as error:
        read_dataset()
    lines = str(error.value).splitlines()[1:]
    causes = [("1.png", "99x24"), ("cut.jpg", "truncated"), ("text.png", "identify"), ("gone.png", "missing")]
    assert all(name in line and cause in line for line, (name, cause) in zip(lines, causes, strict=True))


def update_second_annotation(**change):
    return lambda document: document["annotations"][1].update(change)


INVALID_VARIANTS = {
    "boxes but no masks": remove_keys("annotations", "segmentation"),
    "annotation 2 has category_id 9": update_second_annotation(category_id=9),
    "annotation 2 has a malformed": update_second_annotation(segmentation=[[1, 2, 3, 4, 5, 6, 7]]),
    "2 has a malformed": update_second_annotation(segmentation={"size": [HEIGHT, WIDTH], "counts": [5, 5]}),
    "has a malformed": update_second_annotation(segmentation="polygon"),
    "the mask of annotation 2 says 4x2": update_second_annotation(
        segmentation={"size": [2, 4], "counts": [4, 4]}
    ),
    "mask of annotation 2 says 4x2": replace_square([{"size": [2, 4], "counts": [4, 4]}]),
    "2 has a malformed segmentation": replace_square([SQUARE, {"counts": "abc"}]),
    "image id 1 is both": lambda d: d["images"][1].update(id=1),
    "category id 1 is both": lambda d: d["categories"][1].update(id=1),
    "needs both 'id' and 'file_name'": remove_keys("images", "file_name"),
    "no list of objects named 'categories'": lambda d: d.pop("categories"),
    "lists no images": lambda d: d["images"].clear(),
}


@pytest.mark.parametrize(("message", "change"), INVALID_VARIANTS.items(), ids=INVALID_VARIANTS)
def test_invalid_document_error_names_file(read_dataset, document, message, change):
    change(document)
    with pytest.raises(ValueError, match=f"(?s)labels.json: .*{message}"):
        read_dataset()


def test_truncated_json_error_names_file(images):
    (images / "cut.json").write_text(json.dumps(STANDARD_DOCUMENT)[:-9])
    with pytest.raises(ValueError, match=r"cut\.json: not valid JSON"):
        read_coco(images, images / "cut.json")


def test_oversized_file_is_rejected_before_reading(images):
    with (images / "huge.json").open("wb") as file:
        file.truncate(coco_json.MAX_FILE_BYTES + 1)  # sparse
    with pytest.raises(ValueError, match="over the limit"):
        read_coco(images, images / "huge.json")
