"""The files of `predict --formats`, read back with the libraries that their users have."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import cpseg_fast
from cpseg_fast import RLE, encode_rle
from cpseg_fast.engine.predict import FORMATS, Prediction, predict_files
from cpseg_fast.engine.reporting import vector_formats, writers
from cpseg_fast.engine.reporting.spreadsheets import escape_text

STORED_RUNS = Path(__file__).parent / "format_1"


@pytest.fixture
def predictor(tmp_path, monkeypatch):
    """The working directory has `images/a.png`, which has objects, and `images/blank.png`."""
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    shutil.copy(STORED_RUNS / "image.png", "images/a.png")
    with Image.open("images/a.png") as image:
        Image.new(image.mode, image.size, image.getpixel((0, 0))).save("images/blank.png")
    return cpseg_fast.load(STORED_RUNS / "contour", "cpu", score_threshold=0.3)


def run_predict(predictor, output_directory="out", formats=FORMATS, **options):
    predict_files(predictor, [Path("images")], Path(output_directory), formats=formats, **options)


def read_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


def make_prediction(masks):
    return Prediction(masks, torch.full((len(masks),), 0.5), torch.arange(len(masks)) % 2, masks.boxes())


def make_noise_masks(seed):
    """Return non-empty masks with holes, islands in holes, and parts that touch at a corner."""
    rng = np.random.default_rng(seed)
    dense = rng.random((3, *rng.integers(1, 16, 2))) < rng.random((3, 1, 1))
    dense[:, -1, -1] = True
    return dense


def rasterize_geometry(geometry, size):
    shapely = pytest.importorskip("shapely")
    shape = shapely.from_geojson(json.dumps(geometry))
    assert shape.is_valid, shapely.is_valid_reason(shape)
    return shapely.contains_xy(shape, *(np.indices(size)[::-1] + 0.5))


def rasterize_yolo_row(coco, row, size):
    points = np.array(row.split()[1:], float).reshape(-1, 2) * size[::-1]
    return coco.decode(coco.frPyObjects([points.ravel().tolist()], *size))[..., 0]


def test_all_formats_describe_same_objects(predictor, coco, monkeypatch):
    for module in (writers, vector_formats):
        monkeypatch.setattr(module, "CHUNK_SIZE", 1)
    run_predict(predictor)
    results = json.loads(Path("out/results.json").read_text())
    masks = np.stack([coco.decode(result["segmentation"]) for result in results]).astype(bool)
    pixels, size = np.atleast_3d(Image.open("images/a.png")), masks.shape[1:]
    assert len(results) == len(predictor.predict("images/a.png")) > 1

    labels = tifffile.imread("out/a.labels.tif")
    assert labels.dtype == np.uint16
    assert np.array_equal(labels, np.where(masks.any(0), masks.argmax(0) + 1, 0))
    features = json.loads(Path("out/a.geojson").read_text())["features"]
    lines = Path("out/a.txt").read_text().splitlines()
    objects = zip(results, masks, read_rows("out/objects.csv"), features, lines, strict=True)
    for object_id, (result, mask, row, feature, line) in enumerate(objects, 1):
        assert (row["file_name"], row["category"]) == ("images/a.png", result["category"])
        assert (int(row["object_id"]), int(row["area"])) == (object_id, mask.sum())
        x, y, width, height = result["bbox"]
        assert [int(row[key]) for key in ("x0", "y0", "x1", "y1")] == [x, y, x + width, y + height]
        assert float(row["centroid_x"]) == pytest.approx(mask.nonzero()[1].mean() + 0.5)
        assert float(row["mean_intensity_0"]) == pytest.approx(pixels[mask, 0].mean())
        assert feature["properties"] == {
            "objectType": "detection",
            "classification": {"name": result["category"]},
            "measurements": {"object_id": object_id, "score": result["score"]},
        }
        assert np.array_equal(rasterize_geometry(feature["geometry"], size), mask)
        assert predictor.classes[int(line.split()[0])] == result["category"]
        assert np.array_equal(rasterize_yolo_row(coco, line, size), mask)

    counts = read_rows("out/counts.csv")
    assert [(row["file_name"], int(row["count"])) for row in counts] == [
        ("images/a.png", len(results)),
        ("images/blank.png", 0),
    ]
    for name in predictor.classes:
        assert int(counts[0][f"count_{name}"]) == sum(result["category"] == name for result in results)
    assert not tifffile.imread("out/blank.labels.tif").any()
    assert json.loads(Path("out/blank.geojson").read_text()) == {"type": "FeatureCollection", "features": []}
    assert Path("out/blank.txt").read_text() == ""


@settings(max_examples=40)
@given(seed=st.integers(0, 2**32 - 1))
def test_outlines_of_any_mask_are_exact(coco, seed):
    dense = make_noise_masks(seed)
    prediction = make_prediction(encode_rle(torch.from_numpy(dense)))
    features = json.loads(vector_formats.encode_geojson(prediction, "ab"))["features"]
    rows = vector_formats.encode_yolo(prediction).decode().splitlines()
    for mask, feature, row in zip(dense, features, rows, strict=True):
        assert np.array_equal(rasterize_geometry(feature["geometry"], mask.shape), mask)
        assert np.array_equal(rasterize_yolo_row(coco, row, mask.shape), mask)


def test_ultralytics_reads_yolo_text(tmp_path):
    utils = pytest.importorskip("ultralytics.data.utils")
    dense = torch.rand(3, 20, 30) > torch.tensor([0.3, 0.9, 1.0]).view(3, 1, 1)
    dense[2, -1, -1] = True
    prediction = make_prediction(encode_rle(dense))
    Image.new("L", (30, 20)).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_bytes(vector_formats.encode_yolo(prediction))
    _, rows, _, segments, *_, message = utils.verify_image_label(
        (str(tmp_path / "a.png"), str(tmp_path / "a.txt"), "", False, 2, 0, 0, False)
    )
    assert (message, rows[:, 0].tolist()) == ("", [0, 1, 0])
    boxes = [np.concatenate([points.min(0), points.max(0)]) * [30, 20, 30, 20] for points in segments]
    np.testing.assert_allclose(boxes, prediction.boxes, atol=1e-4)


def test_label_image_holds_more_than_65535_objects():
    expected = np.arange(1, 256 * 256 + 1).reshape(256, 256)
    content = writers.encode_label_image(make_prediction(RLE.from_label_image(expected)[0]))
    assert np.array_equal(tifffile.imread(io.BytesIO(content)), expected)


def test_only_names_that_spreadsheets_convert_are_escaped():
    converted = ["=1+1", "+a", "-a", "@a", "\t=a", " =a", "'a", "007", "1E5", "3/4", "SEPT2", "1-Mar", "true"]
    unchanged = ["cell", "a=b", "e5", "may", "CD8+", "001.tif", "images/1.png", "2cell", "细胞"]
    assert list(map(escape_text, converted + unchanged)) == [f"'{name}" for name in converted] + unchanged


def test_names_survive_in_csv(predictor):
    names = ['=HYPERLINK("a",\n"b").png', "é;细胞.png"]
    for name in names:
        shutil.copy("images/a.png", name)
    predictor.classes = [f"={name}" for name in predictor.classes]
    predict_files(predictor, list(map(Path, names)), Path("out"), overlays=False)
    assert [row["file_name"] for row in read_rows("out/counts.csv")] == [f"'{names[0]}", names[1]]
    assert {row["category"][:2] for row in read_rows("out/objects.csv")} == {"'="}
    assert Path("out/objects.csv").read_bytes().startswith(b"\xef\xbb\xbf")


def test_gray_and_color_images_share_objects_file(predictor):
    with Image.open("images/a.png") as image:
        image.convert("L").save("images/0.png")
    predictor = cpseg_fast.load(STORED_RUNS / "contour", "cpu", score_threshold=0.05)
    run_predict(predictor, formats=["csv"], overlays=False)
    rows = read_rows("out/objects.csv")
    assert {(row["image_id"], row["mean_intensity_2"] == "") for row in rows} >= {("1", True), ("2", False)}
    assert sorted(read_files("out")) == ["counts.csv", "objects.csv"]


def test_each_frame_has_its_own_outputs(predictor):
    frames = np.stack([np.array(Image.open(f"images/{name}.png")) for name in ("blank", "a")])
    tifffile.imwrite("movie.tif", frames, imagej=True, metadata={"axes": "TYXS"})
    predict_files(predictor, [Path("movie.tif")], Path("out"), formats=FORMATS)
    counts = [(row["image_id"], row["frame"], row["count"] != "0") for row in read_rows("out/counts.csv")]
    assert counts == [("1", "0", False), ("2", "1", True)]
    assert {result["frame"] for result in json.loads(Path("out/results.json").read_text())} == {1}
    assert [tifffile.imread(f"out/movie.frame000{frame}.labels.tif").any() for frame in (0, 1)] == [
        False,
        True,
    ]


def test_files_of_user_are_kept_and_outputs_are_not_predicted(predictor):
    user_files = dict.fromkeys(("a.txt", "a.geojson", "a.labels.tif", "counts.csv"), b"drawn by the user")
    for name, content in user_files.items():
        Path("images", name).write_bytes(content)
    for _ in range(2):
        run_predict(predictor, "images")
    assert len(read_rows("images/counts.csv")) == 2
    assert [path.name for path in Path("images").glob("*/")] == ["previous"]
    assert read_files("images/previous") == user_files


def test_only_label_images_beside_their_image_are_skipped(predictor, capsys):
    for name in ("a_masks.png", "a_mask.jpg", "surgical_mask.png"):
        Image.open("images/a.png").save(f"images/{name}")
    run_predict(predictor, formats=["csv"], overlays=False)
    names = {Path(row["file_name"]).name for row in read_rows("out/counts.csv")}
    assert names == {"a.png", "blank.png", "a_mask.jpg", "surgical_mask.png"}
    assert "Skipped 1 label images: images/a_masks.png" in capsys.readouterr().out


def test_other_formats_are_not_removed(predictor):
    run_predict(predictor, formats=["coco", "csv"])
    expected = read_files("out")
    run_predict(predictor, formats=["yolo"], overlays=False)
    assert read_files("out").items() > expected.items()


@pytest.mark.parametrize(
    ("formats", "message"), [(["xml"], "formats must be one of"), ([], "formats is empty")]
)
def test_invalid_formats_raise(predictor, formats, message):
    with pytest.raises(ValueError, match=message):
        run_predict(predictor, formats=formats, overlays=False)


@pytest.mark.deep
def test_torchrun_writes_same_files_as_one_process(predictor):
    """The shards differ in length, and the second process has an unreadable image and a duplicate stem."""
    Path("images/b.png").write_text("not an image")
    Path("images/c").mkdir()
    for name in ("c/a.png", "d.png"):
        shutil.copy("images/a.png", f"images/{name}")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    for name, launcher in {"one": [], "two": [*torchrun, *loopback]}.items():
        command = ["-m", "cpseg_fast", "predict", STORED_RUNS / "contour", "images", "--out", name]
        process = subprocess.run(
            [sys.executable, *launcher, *command, "--device", "cpu", "--formats", *FORMATS],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert process.returncode == 1
        assert process.stderr.count("1 of 5 images were skipped") == 1, process.stderr
    assert len(read_files("one")) == 4 + 4 * 4
    assert read_files("two") == read_files("one")
