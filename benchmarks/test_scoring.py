"""COCO's mask AP, as `eval` and validation compute it, against the fastest evaluators."""

import json
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from PIL import Image

from cpseg_fast import Polygons, rasterize_rle
from cpseg_fast.data.coco import read_coco
from cpseg_fast.engine.inference.prediction import Prediction
from cpseg_fast.engine.reporting.comparison import ImageComparer
from cpseg_fast.engine.reporting.metrics import compute_metrics

EVALUATORS = [name for name in ("hotcoco", "ultrafast_pycocotools") if find_spec(name)]


def make_image(workloads, size, object_count, detection_count, class_count):
    """Return annotations, and detections that are shifted copies of them, some with another label."""
    rng, segmentations = workloads.rng, workloads.make_segmentations(object_count, size)
    polygons, labels = Polygons.from_coco(segmentations), rng.integers(class_count, size=object_count)
    annotations = [
        {"segmentation": segmentation, "category_id": label, "area": area, "iscrowd": 0}
        | {"bbox": [x0, y0, x1 - x0, y1 - y0]}
        for segmentation, label, area, (x0, y0, x1, y1) in zip(
            segmentations, labels.tolist(), polygons.areas().tolist(), polygons.boxes().tolist(), strict=True
        )
    ]
    rows = torch.arange(detection_count) % object_count
    matrices = torch.eye(2, 3).repeat(detection_count, 1, 1)
    matrices[..., 2] = (
        torch.randn(detection_count, 2) * torch.linspace(1, size[0] / 20, detection_count)[:, None]
    )
    masks = rasterize_rle(polygons[rows].transform(matrices), size)
    is_relabeled = torch.rand(detection_count) < torch.linspace(0, 1, detection_count)
    labels = torch.where(is_relabeled, torch.randint(class_count, rows.shape), torch.from_numpy(labels)[rows])
    scores = torch.rand(detection_count).sort(descending=True).values
    return annotations, Prediction(masks, scores, labels, masks.boxes())


def evaluate_with_library(library, ground_truth, results):
    evaluator = library.COCOeval(ground_truth, ground_truth.loadRes(list(map(dict, results))), "segm")
    evaluator.evaluate()
    evaluator.accumulate()
    precisions = evaluator.eval["precision"][..., 0, -1]
    return 100 * precisions[precisions >= 0].mean()


@pytest.mark.parametrize(
    ("image_count", "size", "object_count", "detection_count", "class_count", "goal"),
    [(75, (256, 256), 30, 60, 1, 1), (200, (480, 640), 7, 100, 80, 1)],
    ids=["cells", "photos"],
)
def test_scoring(
    run_benchmark,
    workloads,
    device,
    tmp_path,
    image_count,
    size,
    object_count,
    detection_count,
    class_count,
    goal,
):
    if device != "cpu":
        pytest.skip("scoring runs on the CPU")
    categories = [{"id": label, "name": str(label)} for label in range(class_count)]
    document, detections, results = {"images": [], "annotations": [], "categories": categories}, [], []
    for image in range(image_count):
        Image.new("1", size[::-1]).save(tmp_path / f"{image}.png")
        document["images"].append(
            {"id": image, "file_name": f"{image}.png", "height": size[0], "width": size[1]}
        )
        annotations, entry = make_image(workloads, size, object_count, detection_count, class_count)
        document["annotations"] += [
            annotation | {"image_id": image, "id": image * object_count + number}
            for number, annotation in enumerate(annotations, 1)
        ]
        detections.append(entry)
        results += entry.to_coco(image, range(class_count))
    (tmp_path / "coco.json").write_text(json.dumps(document))
    dataset = read_coco(tmp_path, tmp_path / "coco.json")

    def compute_ap():
        comparer = ImageComparer(dataset, dataset.classes, min_f1_score=0.5)
        comparisons = {image: comparer.compare_image(image, entry) for image, entry in enumerate(detections)}
        return compute_metrics(dataset, comparisons, 0.5)["mask_ap"]

    libraries = {name.replace("_", "-"): import_module(name) for name in EVALUATORS}
    run_benchmark(
        "scoring",
        f"{image_count} x {object_count} objects and {detection_count} detections, {class_count} classes",
        compute_ap,
        {
            name: partial(evaluate_with_library, library, library.COCO(str(tmp_path / "coco.json")), results)
            for name, library in libraries.items()
        },
        matches=lambda actual, expected: actual == pytest.approx(expected),
        goal=goal,
        reference=False,
    )
