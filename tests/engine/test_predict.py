import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import cpseg_fast
from cpseg_fast import RLE
from cpseg_fast.data.coco import read_coco
from cpseg_fast.engine.predict import predict_files
from tests.data.pixels import convert_to_rgb


@pytest.fixture(scope="module")
def predictor(trained):
    return cpseg_fast.load(trained.directory, "cpu", score_threshold=0.3)


def test_prediction_is_independent_of_input_type(predictor, shapes):
    path = shapes.images / "val-001.png"
    array = np.array(Image.open(path))
    first = predictor.predict(path)
    assert isinstance(first.masks, RLE)
    assert first.boxes.shape == (len(first.masks), 4)
    assert len(first.scores) == len(first.labels) > 0
    for image in (str(path), Image.open(path), array, torch.from_numpy(array).permute(2, 0, 1)):
        assert predictor.predict(image).to_coco(1, [1, 2, 3]) == first.to_coco(1, [1, 2, 3])


def test_detection_count_is_not_limited(predictor, shapes):
    dataset = read_coco(shapes.images, shapes.val)
    row = torch.cat([convert_to_rgb(dataset.decode_image(i)) for i in range(len(dataset))], 2)
    expected = 12 * len(dataset.labels)
    assert expected > 300
    assert len(predictor.predict(row.repeat(1, 12, 1))) == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("size", [(1, 1), (3, 200), (65, 33)])
def test_small_and_odd_image_sizes(predictor, size):
    assert predictor.predict(np.zeros(size, np.uint8)).masks.decode().shape[1:] == size


def test_resizing_beyond_pixel_limit_raises(trained):
    with pytest.raises(ValueError, match="100000x100000 exceeds the limit"):
        cpseg_fast.load(trained.directory, scale=1000.0).predict(np.zeros((100, 100), np.uint8))


def test_duplicate_file_names_get_unique_outputs(predictor, shapes, tmp_path, capsys):
    for n, name in enumerate(["a/x.png", "b/x.png", "X.PNG"], 1):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(shapes.images / f"val-00{n}.png", tmp_path / name)
    (tmp_path / "._X.PNG").write_text("macOS keeps attributes here")
    for _ in range(2):  # the second time, the overlays lie among the inputs
        predict_files(predictor, [tmp_path, tmp_path / "a/x.png"], tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert len({(r["image_id"], r["file_name"]) for r in results}) == 3
    assert len({path.read_bytes() for path in tmp_path.glob("*.overlay.png")}) == 3
    assert (tmp_path / "X.PNG").read_bytes() == (shapes.images / "val-003.png").read_bytes()
    assert re.search("end to end: read .* network .* NMS and masks", capsys.readouterr().out)


def test_unreadable_image_is_reported_and_skipped(predictor, shapes, tmp_path):
    (tmp_path / "bad.jpg").write_text("not an image")
    with pytest.raises(ValueError, match=r"1 of 2 images were skipped.*bad\.jpg"):
        predict_files(predictor, [tmp_path / "bad.jpg", shapes.images / "val-001.png"], tmp_path / "out")
    assert {r["image_id"] for r in json.loads((tmp_path / "out/results.json").read_text())} == {2}


def test_zero_detections_write_empty_list(trained, shapes, tmp_path):
    predict_files(
        cpseg_fast.load(trained.directory, score_threshold=1.0), [shapes.images / "val-001.png"], tmp_path
    )
    assert json.loads((tmp_path / "results.json").read_text()) == []
    assert (tmp_path / "val-001.overlay.png").exists()
