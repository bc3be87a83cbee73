"""Stored run directories of each format version. Every later release must open them and predict the same.

Never regenerate them: a new format version adds its own directory.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import cpseg_fast

FORMAT_1, FORMAT_2 = (Path(__file__).parent / name for name in ("format_1", "format_2"))


def make_items(run_name):
    """The training data of a format-2 run: four rectangles an image, in two 12-bit channels or 8-bit RGB."""
    items = []
    for index in range(8):
        image, masks = torch.arange(3 * 64 * 64).view(3, 64, 64) * 37 % 101, torch.zeros(4, 64, 64).bool()
        for number in range(4):
            top, left = 32 * (number // 2) + (3 * index + number) % 9, 32 * (number % 2) + 5 * index % 7
            masks[number, top : top + 16 + index % 4, left : left + 16 + number] = True
            image[number % 2] += masks[number] * (2500 + 300 * number)
        image = (image // 16).byte() if run_name == "encoder" else image[:2].to(torch.uint16)
        items.append((image, {"masks": masks, "labels": [0, 1, 0, 1]}))
    return items


def assert_stored_results(prediction, directory, run_name):
    expected = json.loads((directory / "expected.json").read_text())[run_name]
    assert prediction.labels.tolist() == expected["labels"]
    assert prediction.scores.tolist() == pytest.approx(expected["scores"], abs=1e-3)
    assert prediction.masks.areas().tolist() == pytest.approx(expected["areas"], abs=2)


@pytest.mark.parametrize("run_name", ["contour", "condinst"])
def test_format_1_run_predicts_stored_results(run_name):
    predictor = cpseg_fast.load(FORMAT_1 / run_name, "cpu", score_threshold=0.3)
    assert_stored_results(predictor.predict(FORMAT_1 / "image.png"), FORMAT_1, run_name)


@pytest.mark.parametrize("run_name", ["contour", "condinst", "extremenet", "encoder"])
def test_format_2_run_predicts_stored_results(run_name):
    prediction = cpseg_fast.load(FORMAT_2 / run_name, "cpu").predict(make_items(run_name)[0][0])
    assert_stored_results(prediction, FORMAT_2, run_name)


def test_format_2_run_resumes(tmp_path):
    out = shutil.copytree(FORMAT_2 / "contour", tmp_path / "run")
    data = {"dataset": make_items("contour"), "classes": ["first", "second"]}
    run = cpseg_fast.train(out=out, resume=True, steps=162, device="cpu", **data)
    assert [entry["step"] for entry in run.read_log()] == [162]
    assert len(cpseg_fast.load(run, "cpu").predict(data["dataset"][0][0])) == 4
