"""`cpseg_fast.train`, and the agreement of all sources of training data."""

import gc
import json
import random
import re
import runpy
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

import cpseg_fast
from cpseg_fast.cli import main
from cpseg_fast.data.readers import read_dataset
from cpseg_fast.data.torch_dataset import read_torch_dataset
from cpseg_fast.engine.reporting.metrics import compute_mask_ap
from cpseg_fast.engine.training.arguments import DataSources
from tests.data.scenes import get_outline, list_expected_masks, list_masks, make_scene, write_all_formats

SEEDS = {"train": [1, 2, 3], "val": [4, 5]}
TINY = {"stage_widths": [4, 8, 8], "width": 8, "map_width": 8, "batch_size": 2, "steps": 3, "device": "cpu"}


class Scenes(torch.utils.data.Dataset):
    def __init__(self, seeds, transform=lambda image, target: (image, target)):
        self.seeds, self.transform = seeds, transform

    def __len__(self):
        return len(self.seeds)

    def __getitem__(self, index):
        pixels, labels, _ = make_scene(self.seeds[index])
        masks = tv_tensors.Mask(labels == np.arange(1, 7)[:, None, None])
        return self.transform(tv_tensors.Image(pixels), {"masks": masks, "labels": torch.zeros(6).long()})


def get_sources(directory, split):
    root = directory / split
    return {
        "coco": (root / "images", root / "coco.json"),
        "label images": (root / "images", root / "masks"),
        "yolo": (None, directory / "data.yaml"),
    }


def format_arguments(images, annotations):
    return ["--annotations", str(annotations), *(["--images", str(images)] if images else [])]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("formats")
    write_all_formats(directory, SEEDS)
    return directory


@pytest.fixture(scope="module")
def runs(data_directory):
    return {
        name: cpseg_fast.train(*source, data_directory / "runs" / name, **TINY)
        for name, source in get_sources(data_directory, "train").items()
    }


def test_all_sources_give_same_weights_and_callbacks_receive_log(runs, tmp_path):
    entries = []
    run = cpseg_fast.train(
        dataset=Scenes(SEEDS["train"]),
        val_dataset=Scenes(SEEDS["val"]),
        classes=["cell"],
        out=tmp_path,
        callbacks=[entries.append],
        **TINY,
    )
    assert entries == run.read_log() and "loss" in entries[0] and "mask_ap" in entries[-1]
    assert cpseg_fast.load(run).classes == ["cell"]
    for other in runs.values():
        torch.testing.assert_close(other.read_weights(), run.read_weights(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("trained_on", ["coco", "label images"])
def test_all_formats_give_same_results(runs, data_directory, tmp_path, trained_on):
    outputs = []
    for name, source in get_sources(data_directory, "val").items():
        options = ["--out", str(tmp_path / name), "--score-threshold", "0", "--max-detections", "20"]
        assert main(["eval", str(runs[trained_on].directory), *format_arguments(*source), *options]) == 0
        results = json.loads((tmp_path / name / "results.json").read_text())
        outputs.append([result | {"file_name": None} for result in results])  # COCO's ids need no file name
    assert len(outputs[0]) > 0 and outputs[0] == outputs[1] == outputs[2]


def test_all_formats_give_same_metrics(data_directory):
    datasets = [read_dataset(*source, "scoring") for source in get_sources(data_directory, "val").values()]
    results = [
        {"image_id": image_id, "category_id": 1, "score": 0.5, "segmentation": mask}
        for image_id, seed in enumerate(SEEDS["val"], 1)
        for mask in cpseg_fast.RLE.from_label_image(np.roll(make_scene(seed)[1], 1, 1))[0].to_coco()
    ]
    scores = [compute_mask_ap(dataset, results, [0, 1])["mask_ap"] for dataset in datasets]
    assert 50 < scores[0] == scores[1] == scores[2] < 100


def test_yolo_validation_reads_val_split_despite_training_images(data_directory):
    path = data_directory / "data.yaml"
    sources = DataSources(data_directory / "train/images", path, None, None, None, path, None)
    training = sources.read_training_set()
    assert list_masks(training) == list_expected_masks(SEEDS["train"])
    assert list_masks(sources.read_validation_set(training)) == list_expected_masks(SEEDS["val"])


def test_validation_images_default_to_label_directory_if_training_images_do(tmp_path):
    write_all_formats(tmp_path, SEEDS)
    root = tmp_path / "train"
    sources = DataSources(root, root, None, None, None, tmp_path / "val", None)
    validation = sources.read_validation_set(sources.read_training_set())
    assert list_masks(validation) == list_expected_masks(SEEDS["val"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"learning_rat": 0.1}, "no setting 'learning_rat': did you mean 'learning_rate'"),
        ({"epochs": 3}, "no setting 'epochs'"),
        ({"steps": "3"}, "steps must be an integer"),
        ({"callbacks": print}, "sequence of callables"),
        ({"annotations": "a.json"}, "not both"),
        ({"classes": None}, "dataset and classes"),
        ({"classes": "cell"}, "sequence of names"),
        ({"dataset": iter([])}, "map-style"),
        ({"out": None}, "needs out"),
    ],
)
def test_invalid_arguments_raise(tmp_path, arguments, message):
    with pytest.raises(TypeError, match=message):
        cpseg_fast.train(**{"dataset": Scenes([1]), "classes": ["cell"], "out": tmp_path / "run"} | arguments)
    assert not (tmp_path / "run").exists()


PIXELS, LABELS, BOXES = make_scene(1)
MASKS = np.arange(1, 7)[:, None, None] == LABELS
OUTLINES = np.array([get_outline(box) for box in BOXES])
EQUIVALENT_TARGETS = {
    "uint8 array": {"masks": MASKS.astype(np.uint8) * 255},
    "float tensor": {"masks": torch.from_numpy(MASKS).float()},
    "RLE": {"masks": cpseg_fast.encode_rle(torch.from_numpy(MASKS))},
    "COCO polygons": {"polygons": OUTLINES[:, None].tolist()},
    "flat polygons": {"polygons": OUTLINES.tolist()},
    "point arrays": {"polygons": list(OUTLINES.reshape(6, 4, 2))},
    "contour tensor": {"polygons": torch.from_numpy(OUTLINES).view(6, 4, 2)},
    "Polygons": {"polygons": cpseg_fast.Polygons.from_masks(torch.from_numpy(MASKS))},
}


@pytest.mark.parametrize("target", EQUIVALENT_TARGETS.values(), ids=EQUIVALENT_TARGETS)
def test_target_type_does_not_matter(target):
    background = {"masks": torch.zeros(0, 48, 64), "labels": torch.tensor([])}
    items = [(Image.fromarray(PIXELS), target | {"labels": [0] * 6}), (PIXELS, background)]
    dataset = read_torch_dataset(items, ["cell"])
    assert (list_masks(dataset), dataset.notes) == ([*list_expected_masks([1]), []], [])


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"masks": MASKS, "labels": [1] * 6}, "has label 1"),
        ({"masks": MASKS, "labels": [0] * 5}, "6 objects"),
        ({"masks": LABELS, "labels": [0] * 6}, r"shape \[N, 48, 64\]"),
        ({"boxes": BOXES, "labels": [0] * 6}, 'needs "masks" or "polygons"'),
    ],
)
def test_invalid_item_error_names_index(target, message):
    with pytest.raises(ValueError, match=rf"dataset\[1\].*{message}"):
        read_torch_dataset([Scenes([1])[0], (PIXELS, target)], ["cell"])


def test_pixels_are_not_retained():
    references = []

    def record_image(image, target):
        references.append(weakref.ref(image.untyped_storage()))
        return image, target

    dataset = read_torch_dataset(Scenes([1, 2], record_image), ["cell"])
    gc.collect()
    assert references and not any(reference() for reference in references)
    read_count = len(references)
    assert torch.equal(dataset.decode_image(1)[0], torch.from_numpy(make_scene(2)[0]))
    assert len(references) == read_count + 1


def shift_randomly(draw):
    def transform(image, target):
        shift = int(draw(1, 60))
        return image.roll(shift, -1), target | {"masks": target["masks"].roll(shift, -1)}

    return transform


@pytest.mark.parametrize(
    "transform", [v2.RandomCrop(40), shift_randomly(random.randint), shift_randomly(np.random.randint)]
)
def test_random_transforms_keep_masks_on_their_objects(transform):
    state = torch.get_rng_state()
    dataset = read_torch_dataset(Scenes([1, 2, 3], transform), ["cell"])
    assert "random transforms" in dataset.format_summary()
    for index in (2, 0, 1):
        assert torch.equal(
            dataset.decode_image(index)[0] > 100, dataset.rasterize_masks(index).decode().any(0)
        )
    assert torch.equal(torch.get_rng_state(), state)


def test_transform_with_private_generator_raises():
    with pytest.raises(ValueError, match=r"dataset\[0\] has other objects each time"):
        read_torch_dataset(Scenes([1, 2], shift_randomly(np.random.default_rng(0).integers)), ["cell"])


def test_documented_loop_logs_falling_loss_to_tensorboard(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    (tmp_path / "loop.py").write_text(re.search(r"(?s)## Your own loop.*?```python\n(.*?)```", page)[1])
    monkeypatch.chdir(tmp_path)
    runpy.run_path("loop.py")
    losses = [event.value for event in EventAccumulator("logs").Reload().Scalars("loss/total")]
    assert len(losses) == 20 and losses[-1] < 0.7 * losses[0]
