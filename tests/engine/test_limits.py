"""Reports of `max_candidates` and `max_detections`, and evaluation of a test set, on the stored runs."""

import json
import warnings
from pathlib import Path

import pytest

import cpseg_fast
from cpseg_fast.data.coco import read_coco
from cpseg_fast.engine.evaluate import evaluate_dataset
from cpseg_fast.engine.predict import predict_files
from cpseg_fast.engine.reporting.metrics import format_validation_metrics

FIXTURE_DIRECTORY = Path(__file__).parent / "format_1"
IMAGE = FIXTURE_DIRECTORY / "image.png"


def load_predictor(model="contour", **settings):
    return cpseg_fast.load(FIXTURE_DIRECTORY / model, "cpu", score_threshold=0.1, **settings)


def write_dataset(directory, **document):
    document["images"] = [{"id": 4071, "file_name": IMAGE.name}]
    (directory / "coco.json").write_text(json.dumps(document))
    return read_coco(FIXTURE_DIRECTORY, directory / "coco.json")


@pytest.mark.parametrize("name", ["max_candidates", "max_detections"])
@pytest.mark.parametrize(
    ("model", "settings"),
    [("contour", {}), ("contour", {"nms": "mask"}), ("condinst", {}), ("extremenet", {})],
)
def test_limit_is_reported_only_if_exceeded(model, settings, name):
    with warnings.catch_warnings(action="error", category=UserWarning):
        complete = load_predictor(model, **settings, **{name: 100_000}).predict(IMAGE)
    with pytest.warns(UserWarning, match=name):
        (limited,) = load_predictor(model, **settings, **{name: 1}).predict_batch([IMAGE])
    assert (complete.exceeded_limits, limited.exceeded_limits) == ((), (name,))
    assert len(limited) < len(complete)


def test_detection_count_equal_to_limit_is_not_reported():
    detection_count = len(load_predictor().predict(IMAGE))
    assert load_predictor(max_detections=detection_count).predict(IMAGE).exceeded_limits == ()


def test_commands_report_exceeded_limit(tmp_path, capsys):
    predictor, message = load_predictor(max_candidates=2), "max_candidates 2 dropped detections in 1 images"
    predict_files(predictor, [IMAGE], tmp_path / "predictions", overlays=False)
    assert message in capsys.readouterr().out

    annotation = {"image_id": 4071, "category_id": 1, "segmentation": [[0, 0, 9, 0, 9, 9]]}
    dataset = write_dataset(
        tmp_path, categories=[{"id": 1, "name": predictor.classes[0]}], annotations=[annotation]
    )
    evaluate_dataset(predictor, dataset, tmp_path / "scores")
    assert message in capsys.readouterr().out
    metrics = json.loads((tmp_path / "scores/metrics.json").read_text())
    assert metrics["exceeded_limits"] == {"max_candidates": {"value": 2, "image_count": 1}}
    assert message in format_validation_metrics(metrics)


@pytest.mark.parametrize("has_categories", [True, False])
@pytest.mark.parametrize("document", [{}, {"annotations": []}, {"annotations": None}], ids=str)
def test_test_set_gives_results_without_metrics(tmp_path, document, has_categories):
    predictor = load_predictor()
    category_ids = predictor.category_ids
    if has_categories:
        category_ids = [100 + category_id for category_id in category_ids]
        categories = [
            {"id": i, "name": name} for i, name in zip(category_ids, predictor.classes, strict=True)
        ]
        document = document | {"categories": categories}
    evaluate_dataset(predictor, write_dataset(tmp_path, **document), tmp_path / "scores")
    results = json.loads((tmp_path / "scores/results.json").read_text())
    assert results == predictor.predict(IMAGE).to_coco(4071, category_ids) != []
    assert not (tmp_path / "scores/metrics.json").exists()
