import json

import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import cpseg_fast
from cpseg_fast.data.coco import read_coco
from cpseg_fast.engine.evaluate import evaluate_dataset
from cpseg_fast.engine.reporting.metrics import compute_mask_ap, format_metrics, format_validation_metrics


@pytest.fixture
def run_evaluation(trained, shapes, tmp_path):
    def run_evaluation(edit_document=lambda document: None, **settings):
        document = json.loads(shapes.val.read_text())
        edit_document(document)
        (tmp_path / "labels.json").write_text(json.dumps(document))
        predictor = cpseg_fast.load(trained.directory, "cpu", **settings)
        evaluate_dataset(predictor, read_coco(shapes.images, tmp_path / "labels.json"), tmp_path)
        return [json.loads((tmp_path / name).read_text()) for name in ("metrics.json", "results.json")]

    return run_evaluation


def test_metrics_equal_cocoeval_on_the_written_results(run_evaluation, tmp_path):
    metrics, results = run_evaluation(lambda document: document["annotations"][0].update(iscrowd=1))
    ground_truth = COCO(tmp_path / "labels.json")
    oracle = COCOeval(ground_truth, ground_truth.loadRes(results), "segm")
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    assert [metrics[name] for name in ("mask_ap", "mask_ap50", "mask_ap75")] == pytest.approx(
        100 * oracle.stats[:3]
    )


def test_classes_match_by_name_and_results_use_annotation_ids(run_evaluation):
    new_ids = {1: 1000, 2: 0, 3: 7}

    def renumber(document):
        for category in document["categories"]:
            category["id"] = new_ids[category["id"]]
        for image in document["images"]:
            image["id"] = f"image {image['id']}"
        for a in document["annotations"]:
            a.update(
                id=0,
                category_id=new_ids[a["category_id"]],
                image_id=f"image {a['image_id']}",
                area=float("inf"),
            )

    (clean, clean_results), (metrics, results) = run_evaluation(), run_evaluation(renumber)
    assert metrics["mask_ap_by_class"] == clean["mask_ap_by_class"]
    assert results == [
        r | {"category_id": new_ids[r["category_id"]], "image_id": f"image {r['image_id']}"}
        for r in clean_results
    ]


def test_unknown_class_scores_zero_and_no_shared_class_raises(run_evaluation, capsys):
    metrics, results = run_evaluation(lambda document: document["categories"][0].update(name="hoop"))
    assert metrics["mask_ap_by_class"]["hoop"] == 0
    assert {r["category_id"] for r in results} == {2, 3}
    assert "score 0: hoop" in capsys.readouterr().out
    with pytest.raises(ValueError, match="matched by name"):
        run_evaluation(lambda document: [category.update(name="hoop") for category in document["categories"]])


def test_zero_ap_without_detections(run_evaluation):
    metrics, results = run_evaluation(score_threshold=1.0)
    assert (metrics["mask_ap"], metrics["mask_ap50"], metrics["mask_ap75"], results) == (0, 0, 0, [])


def test_crowded_images_also_report_uncapped_ap(tmp_path):
    Image.new("L", (800, 4)).save(tmp_path / "a.png")
    squares = [[[x, 0, x + 3, 0, x + 3, 3, x, 3]] for x in range(0, 800, 4)]
    document = {"images": [{"id": 1, "file_name": "a.png"}], "categories": [{"id": 1, "name": "cell"}]}
    document["annotations"] = [{"image_id": 1, "category_id": 1, "segmentation": s} for s in squares]
    (tmp_path / "a.json").write_text(json.dumps(document))
    dataset = read_coco(tmp_path, tmp_path / "a.json")
    ideal_results = [
        {"image_id": 1, "category_id": 1, "score": 1, "segmentation": m}
        for m in dataset.rasterize_masks(0).to_coco()
    ]
    metrics = compute_mask_ap(dataset, ideal_results, [0])
    assert (metrics["mask_ap"], metrics["mask_ap_uncapped"]) == pytest.approx((100 * 51 / 101, 100))
    assert "best 100 detections" in format_metrics(metrics)
    assert format_validation_metrics(metrics).endswith(
        "50.5 with COCO's cap of 100 detections, 100.0 uncapped"
    )
