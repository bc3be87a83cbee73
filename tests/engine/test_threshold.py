"""The score threshold that training selects, and one label for each object."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import cpseg_fast
from cpseg_fast.data.coco import read_coco
from cpseg_fast.engine.evaluate import evaluate_dataset
from cpseg_fast.engine.inference.overlaps import find_primary_detections
from cpseg_fast.engine.reporting.f1 import F1Curve
from cpseg_fast.engine.run import Run
from cpseg_fast.engine.train import train
from cpseg_fast.engine.training.threshold import ThresholdSelector

STORED_RUNS = Path(__file__).parent / "format_1"


def make_curve(true_scores, false_scores, target_count):
    return F1Curve(np.sort([*true_scores, *false_scores]), np.sort(true_scores), target_count)


def test_threshold_is_centered_between_true_and_false_scores():
    assert make_curve([0.705] * 9, [0.195] * 30, 9).select_threshold() == 0.45
    assert make_curve([], [0.9], 9).select_threshold() == 0.3


def test_count_decides_only_among_thresholds_of_best_f1():
    true_scores = [0.9] * 800 + [0.5] * 80
    assert 0.3 < make_curve(true_scores, [0.5] * 110 + [0.3] * 900, 1000).select_threshold() < 0.5
    assert 0.5 < make_curve(true_scores[:800], [0.5] * 200, 1000).select_threshold() < 0.9


def test_only_coinciding_masks_of_different_classes_are_suppressed():
    masks = torch.zeros(4, 1, 10, dtype=torch.bool)
    for mask, width in zip(masks, [10, 9, 9, 5], strict=True):
        mask[:, :width] = True
    is_primary = find_primary_detections(cpseg_fast.encode_rle(masks), np.array([0, 1, 0, 1]))
    assert is_primary.tolist() == [True, False, True, True]


def test_predict_gives_one_label_and_eval_keeps_all():
    predictor = cpseg_fast.load(STORED_RUNS / "condinst", "cpu")
    for parameter in predictor.model.class_layer.parameters():
        parameter.data[1] = parameter.data[0]
    image = STORED_RUNS / "image.png"
    prediction, ((_, complete),) = (
        predictor.predict(image),
        predictor.stream_predictions([image], for_ap=True),
    )
    assert 2 * len(prediction) == (complete.scores > 0.3).sum() > 0
    assert complete.scores.min() < 0.3


@pytest.mark.parametrize(("stored", "expected"), [(0.05, 0.3), (0.6, 0.6)])
def test_format_1_threshold(tmp_path, stored, expected):
    shutil.copytree(STORED_RUNS / "contour", tmp_path, dirs_exist_ok=True)
    saved = json.loads((tmp_path / "config.json").read_text())
    saved["config"]["score_threshold"] = stored
    (tmp_path / "config.json").write_text(json.dumps(saved))
    assert cpseg_fast.load(tmp_path, "cpu").score_threshold == expected
    assert cpseg_fast.load(tmp_path, "cpu", score_threshold=0.05).score_threshold == 0.05


def test_stored_threshold_has_best_validation_f1(trained, shapes, tmp_path):
    predictor, dataset = cpseg_fast.load(trained.directory, "cpu"), read_coco(shapes.images, shapes.val)
    metrics = evaluate_dataset(predictor, dataset, tmp_path)
    assert (
        metrics["score_threshold"] == predictor.score_threshold == trained.read_log()[-1]["score_threshold"]
    )
    count = sum(map(len, predictor.predict_batch(dataset.paths.tolist())))
    assert count * metrics["precision"] == pytest.approx(len(dataset.labels) * metrics["recall"])
    assert len(json.loads((tmp_path / "results.json").read_text())) > count
    for threshold in (0.05, 0.3, 0.8):
        other = cpseg_fast.load(trained.directory, "cpu", score_threshold=threshold)
        assert evaluate_dataset(other, dataset, tmp_path)["f1"] <= metrics["f1"] + 1


@pytest.mark.parametrize("tile_size", [None, 64])
def test_sample_gives_threshold_of_high_f1(trained, shapes, tmp_path, tile_size):
    shutil.copytree(trained.directory, tmp_path / "run")
    run, dataset = Run.open(tmp_path / "run"), read_coco(shapes.images, shapes.val)
    predictor = cpseg_fast.load(run.directory, "cpu", tile_size=tile_size, scale=1.1 * run.config.scale)
    selector = ThresholdSelector(run, predictor, dataset, is_main_process=True)
    selector.store_threshold(0.999)
    selector.update_if_due()
    metrics = evaluate_dataset(cpseg_fast.load(run.directory, "cpu"), dataset, tmp_path)
    assert metrics["f1"] > trained.read_log()[-1]["f1"] - 5
    selector.store_threshold(0.999)
    selector.update_if_due()
    assert Run.open(run.directory).calibration.score_threshold == 0.999


@pytest.mark.parametrize("has_validation", [False, True])
def test_threshold_passed_to_train_is_kept(tiny, shapes, tmp_path, has_validation):
    validation = {"val_annotations": shapes.val} if has_validation else {}
    train(**tiny, **validation, out=tmp_path, steps=2, score_threshold=0.05)
    assert cpseg_fast.load(tmp_path, "cpu").score_threshold == 0.05


def test_interrupted_run_has_threshold_of_its_checkpoint(trained, shapes, tmp_path):
    def interrupt(entry):
        if entry["step"] > 1:
            raise KeyboardInterrupt

    settings = {"init_from": trained.directory, "steps": 8, "checkpoint_seconds": 0.0, "device": "cpu"}
    with pytest.raises(KeyboardInterrupt):
        train(shapes.images, shapes.train, tmp_path, callbacks=[interrupt], **settings)
    assert 0.05 < cpseg_fast.load(tmp_path, "cpu").score_threshold != 0.3
