"""Metrics of constructed results, compared with pycocotools on the same annotation file."""

import copy
import json

import numpy as np
import pycocotools.mask
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from cpseg_fast import RLE
from cpseg_fast.data.coco import read_coco
from cpseg_fast.engine.evaluate import check_classes
from cpseg_fast.engine.inference.prediction import Prediction
from cpseg_fast.engine.reporting.comparison import ImageComparer
from cpseg_fast.engine.reporting.metrics import compute_mask_ap, compute_metrics

SIDE = 160
IMAGE_IDS = [30, 4, 100, 7]  # COCOeval breaks score ties in id order, not in file order


def make_diamond(x, y, radius):
    """Return an annotation's geometry. Its mask has half the area of its box."""
    polygon = [x - radius, y, x, y - radius, x + radius, y, x, y + radius]
    box = [x - radius, y - radius, 2 * radius, 2 * radius]
    return {"segmentation": [polygon], "area": 2 * radius**2, "bbox": box, "category_id": 1, "iscrowd": 0}


def make_result(image_id, score, *geometry):
    (mask,) = pycocotools.mask.frPyObjects(make_diamond(*geometry)["segmentation"], SIDE, SIDE)
    box = pycocotools.mask.toBbox(mask).tolist()
    return {"image_id": image_id, "category_id": 1, "score": score, "segmentation": mask, "bbox": box}


def write_dataset(directory, annotations):
    for image_id in IMAGE_IDS:
        Image.new("L", (SIDE, SIDE)).save(directory / f"{image_id}.png")
    document = {
        "images": [{"id": i, "file_name": f"{i}.png", "height": SIDE, "width": SIDE} for i in IMAGE_IDS],
        "categories": [{"id": 1, "name": "cell"}],
        "annotations": [{"id": number, **entry} for number, entry in enumerate(annotations, 1)],
    }
    (directory / "coco.json").write_text(json.dumps(document))
    return read_coco(directory, directory / "coco.json")


def score_results(dataset, results):
    comparer, comparisons = ImageComparer(dataset, ["cell"], compares_boxes=True), {}
    for image, image_id in enumerate(dataset.image_ids):
        rows = sorted((row for row in results if row["image_id"] == image_id), key=lambda row: -row["score"])
        masks = RLE.from_coco([row["segmentation"] for row in rows])
        scores, labels = torch.tensor([row["score"] for row in rows]), torch.zeros(len(rows), dtype=int)
        comparisons[image] = comparer.compare_image(image, Prediction(masks, scores, labels, masks.boxes()))
    metrics = compute_metrics(dataset, comparisons, 0.3)
    assert compute_mask_ap(dataset, results, comparisons).items() <= metrics.items()
    return metrics


@pytest.mark.parametrize(
    ("change", "expected_note"),
    [
        ({}, None),
        ({"area": 5}, "area that is not their mask's"),
        ({"bbox": [0, 0, 9, 9]}, "bbox that is not their mask's"),
        ({"segmentation": [[1, 1, 5, 1, 9, 1]]}, None),
    ],
    ids=["correct", "wrong area", "wrong bbox", "no pixels"],
)
def test_metrics_equal_pycocotools(tmp_path, change, expected_note):
    rng, annotations, results = np.random.default_rng(0), [], []
    for image_id in IMAGE_IDS:
        for x, y, radius in [(25, 25, 20), (125, 35, 30), (80, 80, 72), (20, 140, 8)]:
            annotations.append(make_diamond(x, y, radius) | {"image_id": image_id})
            for shift in rng.integers(0, 12, 2).tolist():
                results.append(make_result(image_id, int(rng.integers(1, 4)) / 4, x + shift, y, radius))
    annotations[1] |= change
    dataset = write_dataset(tmp_path, annotations)
    metrics = score_results(dataset, results)

    mask_names = [f"mask_ap{suffix}" for suffix in ("", "50", "75", "_small", "_medium", "_large")]
    for iou_type, names in [("segm", mask_names), ("bbox", ["box_ap", "box_ap50", "box_ap75"])]:
        ground_truth = COCO(tmp_path / "coco.json")
        oracle = COCOeval(ground_truth, ground_truth.loadRes(copy.deepcopy(results)), iou_type)
        oracle.evaluate()
        oracle.accumulate()
        oracle.summarize()
        assert [metrics[name] for name in names] == pytest.approx(100 * oracle.stats[: len(names)])
    assert not any(name.endswith("uncapped") for name in metrics)
    notes = check_classes(["cell"], dataset)
    assert [expected_note in note and note.endswith("ids 2") for note in notes] == [True] * bool(
        expected_note
    )


@pytest.mark.parametrize(
    ("change", "expected_note"), [({"id": 0}, "ids are 0"), ({"area": -1}, "invalid area")]
)
def test_value_that_breaks_pycocotools_is_reported(tmp_path, change, expected_note):
    dataset = write_dataset(tmp_path, [make_diamond(25, 25, 20) | {"image_id": 4} | change])
    metrics = compute_mask_ap(dataset, [make_result(4, 1, 25, 25, 20)], range(4))
    assert metrics["mask_ap_small"] == pytest.approx(100)
    assert expected_note in check_classes(["cell"], dataset)[0]


def test_cap_is_reported_if_it_drops_true_positive(tmp_path):
    dataset = write_dataset(tmp_path, [make_diamond(25, 25, 20) | {"image_id": 4}])
    results = [make_result(4, 0.9, 100, 100, 9)] * 100 + [make_result(4, 0.5, 25, 25, 20)]
    metrics = score_results(dataset, results)
    assert metrics["mask_ap"] == metrics["box_ap"] == 0
    uncapped = [metrics["mask_ap50_uncapped"], metrics["box_ap_uncapped"]]
    assert [*uncapped, metrics["mask_ap_by_class_uncapped"]["cell"]] == pytest.approx([100 / 101] * 3)
