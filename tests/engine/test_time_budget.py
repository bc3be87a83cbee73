"""The `minutes` budget, on a fake clock that advances only in steps and predictions."""

import time
from types import SimpleNamespace

import pytest
from PIL import Image

from cpseg_fast.config import Config
from cpseg_fast.data.coco import read_coco
from cpseg_fast.data.shapes import write_shapes
from cpseg_fast.engine.predict import Predictor
from cpseg_fast.engine.reporting.samples import select_samples
from cpseg_fast.engine.train import train
from cpseg_fast.engine.training.checkpoint import Progress
from cpseg_fast.engine.training.optimizer import Optimizer
from cpseg_fast.engine.training.time_budget import SHUTDOWN_SECONDS, TimeBudget


@pytest.fixture
def clock(monkeypatch):
    """`step` and `image` are the seconds that a step and a prediction take."""
    clock = SimpleNamespace(now=1000.0, step=1, image=0)
    update, predict = Optimizer.update, Predictor._predict_stackable

    def timed_update(*args):
        clock.now += clock.step
        update(*args)

    def timed_predict(self, images, *options):
        clock.now += clock.image * len(images)
        return predict(self, images, *options)

    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    monkeypatch.setattr(Optimizer, "update", timed_update)
    monkeypatch.setattr(Predictor, "_predict_stackable", timed_predict)
    return clock


@pytest.fixture(scope="module")
def mosaic(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mosaic")
    write_shapes(directory, directory / "train.json", 2, side=600)
    return {"images": directory, "annotations": directory / "train.json"}


def test_time_budget_accumulates_across_resumes(clock, tiny, tmp_path):
    clock.step = 10
    # Twenty seconds have elapsed, and a fourth step would leave no time for saving.
    with pytest.raises(ValueError, match=r"only 3 steps, too few to learn.*--resume"):
        train(out=tmp_path, minutes=1, start_time=980.0, **tiny)
    clock.now += 5000
    assert train(out=tmp_path, minutes=6, resume=True, **tiny).read_log()[-1]["step"] == 33


@pytest.mark.parametrize("seconds_per_image", [pytest.param(0.01, marks=pytest.mark.deep), 0.3])
def test_budget_reserves_validation_time(clock, tiny, shapes, tmp_path, seconds_per_image):
    clock.image = seconds_per_image
    log = train(out=tmp_path, minutes=2, val_annotations=shapes.train, **tiny).read_log()
    assert 90 < clock.now - 1000 <= 120
    assert sum("mask_ap" in entry for entry in log) == 1


def test_budget_reserves_overlay_time(clock, tiny, tmp_path):
    clock.image = 4
    train(out=tmp_path, minutes=2, **tiny)
    assert 90 < clock.now - 1000 <= 120


def test_compilation_does_not_end_run_early(clock):
    run, progress = SimpleNamespace(config=Config(steps=0, minutes=1)), Progress()
    budget = TimeBudget(run, progress, clock.now, first_step_compiles=True)
    for step_seconds, expected_seconds in [(35, 35), (1, 37), (1, 38)]:
        clock.now += step_seconds
        progress.step += 1
        assert budget.measure_progress()[0] == pytest.approx(expected_seconds / (60 - SHUTDOWN_SECONDS))


def test_overlays_crop_large_images(tiny, mosaic, tmp_path):
    train(out=tmp_path, steps=1, **tiny | mosaic | {"scale": 2, "short_side": 0, "long_side": 0})
    assert [Image.open(path).size for path in (tmp_path / "samples").iterdir()] == [(512, 512)] * 2


def test_overlay_crop_contains_object(mosaic):
    dataset = read_coco(**mosaic)
    for sample in select_samples(dataset, Config(steps=1, scale=8, short_side=0, long_side=0)):
        assert (sample.height, sample.width) == (128, 128)
        assert (
            dataset.rasterize_masks(sample.image).decode()[0, sample.top :, sample.left :][:128, :128].any()
        )
    assert select_samples(dataset, Config(steps=1, long_side=4096))[0][-2:] == (600, 600)
