"""Whole training steps and predictions of the small recipe."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

import cpseg_fast
from cpseg_fast.data.batches import Batches, PackedBatches
from cpseg_fast.data.coco import read_coco
from cpseg_fast.data.loader import select_worker_count, stream_packed_batches
from cpseg_fast.data.shapes import SHAPES, generate_scene, write_shapes
from cpseg_fast.engine.train import train
from cpseg_fast.engine.training.graphs import GraphedTrainingStep, GraphRecorder
from cpseg_fast.engine.training.optimizer import Optimizer
from cpseg_fast.models import MODEL_NAMES
from tests.integrations.yolo import import_ultralytics

TRAINING_STEPS = 120  # enough for a model to detect objects, so that a prediction has masks
IMAGE_SIDE = 256
# Objects of the size and number of nuclei in microscope images, which the recipe enlarges by about a third.
CELLS = {"radii": (6, 11), "kinds": tuple(SHAPES)[:1], "max_object_count": 30}
PREDICTION_BATCH_SIZE = 32
STEPS_PER_CALL = 30  # more than the loader prefetches, so that the timing includes loading


@pytest.fixture(scope="module")
def load_trained_model(pytestconfig, tmp_path_factory):
    """Return a function that trains each model once, and returns a new predictor and the dataset."""
    directory, device = tmp_path_factory.mktemp("cells"), pytestconfig.getoption("device")
    annotations = directory / "train.json"
    write_shapes(directory, annotations, 16, seed=pytestconfig.getoption("seed"), side=128, **CELLS)

    def load(model):
        if not (directory / model).exists():
            settings = {"model": model, "recipe": "small", "steps": TRAINING_STEPS}
            train(directory, annotations, directory / model, device=device, **settings)
        return cpseg_fast.load(directory / model, device), read_coco(directory, annotations)

    return load


@pytest.fixture(params=MODEL_NAMES)
def predictor_and_dataset(request, load_trained_model):
    return load_trained_model(request.param)


def make_scene(workloads):
    """Return an image and its number of objects."""
    image, masks, _ = generate_scene(workloads.rng, IMAGE_SIDE, **CELLS)
    return image, len(masks)


def predict_strings(predictor, images):
    return [prediction.masks.to_coco() for prediction in predictor.predict_batch(images)]


def format_throughput(image_count, row):
    return f"{1e3 * image_count / row['ms']:,.0f} images/s"


def test_predict(run_benchmark, workloads, predictor_and_dataset):
    predictor, _ = predictor_and_dataset
    image, object_count = make_scene(workloads)
    run_benchmark(
        "predict",
        f"{predictor.model.config.model}, {object_count} objects on 256x256, to RLE strings",
        lambda: predictor.predict(image).masks.to_coco(),
        {},
        matches=None,
    )


def test_predict_batch(run_benchmark, workloads, predictor_and_dataset):
    predictor, _ = predictor_and_dataset
    images = [make_scene(workloads)[0] for _ in range(PREDICTION_BATCH_SIZE)]
    mask_count = sum(map(len, predict_strings(predictor, images)))
    run_benchmark(
        "predict_batch",
        f"{predictor.model.config.model}, {len(images)} x 256x256, to {mask_count} RLE strings",
        lambda: predict_strings(predictor, images),
        {},
        matches=None,
        reference=False,
        make_note=lambda row: format_throughput(len(images), row),
    )


@pytest.mark.parametrize("goal", [2])
def test_predict_batch_against_yolo(run_benchmark, workloads, device, load_trained_model, monkeypatch, goal):
    """YOLO has random weights and finds nothing, so it computes no masks, which favors it."""
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)  # Ultralytics would change the count.
    yolo = import_ultralytics().YOLO("yolo26n-seg.yaml")
    predictor, _ = load_trained_model("contour")
    images, object_counts = zip(*(make_scene(workloads) for _ in range(PREDICTION_BATCH_SIZE)), strict=True)

    def has_expected_counts(strings, yolo_results):
        is_trained = sum(map(len, strings)) == pytest.approx(sum(object_counts), rel=0.2)
        return is_trained and [len(result) for result in yolo_results] == [0] * len(images)

    run_benchmark(
        "prediction",
        f"{len(images)} images of cells, 256x256, to RLE strings",
        lambda: predict_strings(predictor, images),
        {"YOLO26n-seg": lambda: yolo.predict(list(images), imgsz=IMAGE_SIDE, device=device, verbose=False)},
        matches=has_expected_counts,
        goal=goal,
        reference=False,
        make_note=lambda row: format_throughput(len(images), row),
    )


def test_training_step(run_benchmark, predictor_and_dataset):
    predictor, dataset = predictor_and_dataset
    model, config = predictor.model.train(), predictor.model.config
    optimizer = Optimizer(model, config, predictor.device)
    batch = Batches(dataset, config)[0].to(predictor.device)
    run_benchmark(
        "training step",
        f"{config.model}, {config.batch_size} crops of {config.crop}, {config.precision}",
        lambda: optimizer.update(sum(model(batch).values()), 0.0),
        {},
        matches=None,
    )


def test_training_throughput(run_benchmark, device, predictor_and_dataset, tmp_path):
    """The GPU training loop: loader workers, the upload and one graph replay per step."""
    if device == "cpu":
        pytest.skip("requires --device cuda")
    predictor, _ = predictor_and_dataset
    model, config = predictor.model.train(), replace(predictor.model.config, crop=IMAGE_SIDE)
    write_shapes(tmp_path, tmp_path / "train.json", 40, side=IMAGE_SIDE)
    dataset, worker_count = (
        read_coco(tmp_path, tmp_path / "train.json"),
        select_worker_count(predictor.device),
    )
    step = GraphedTrainingStep(model, Optimizer(model, config, predictor.device), GraphRecorder())
    source = PackedBatches(dataset, config, worker_count=worker_count)

    def run_steps():
        for _ in range(STEPS_PER_CALL):
            step.run(next(batches), 0.0)

    with closing(stream_packed_batches(source, 0, pin_memory=True)) as batches:
        run_benchmark(
            "training loop",
            f"{config.model}, {STEPS_PER_CALL} steps of {config.batch_size} x 256x256, with loading",
            run_steps,
            {},
            matches=None,
            reference=False,
            make_note=lambda row: format_throughput(STEPS_PER_CALL * config.batch_size, row),
        )
    assert step.fallback_reason is None
