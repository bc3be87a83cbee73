import json
from pathlib import Path

import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pycocotools.mask import toBbox

from cpseg_fast import extreme_points, load, mask_iou, octagon, rasterize_rle
from cpseg_fast.cli import main
from cpseg_fast.data.coco import read_coco
from cpseg_fast.data.shapes import write_shapes
from cpseg_fast.engine.evaluate import evaluate_dataset
from cpseg_fast.engine.export import export_onnx
from cpseg_fast.engine.train import train
from cpseg_fast.engine.training.recipes import resolve_config

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def run(shapes, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("extremenet")
    sizes = {"width": 32, "batch_size": 4, "refiner_samples": 8}
    return train(
        shapes.images, shapes.train, run_directory, model="extremenet", steps=400, device="cpu", **sizes
    )


@pytest.mark.deep
def test_trained_model_detects_and_refines(run, shapes, tmp_path, capsys):
    dataset, predictor = read_coco(shapes.images, shapes.val), load(run.directory, "cpu")
    octagons = evaluate_dataset(load(run.directory, "cpu", masks="octagon"), dataset, tmp_path)
    refined = evaluate_dataset(predictor, dataset, tmp_path)
    assert refined["mask_ap"] > max(50, octagons["mask_ap"] + 30)
    assert octagons["box_ap"] > 50
    assert f"Box AP {refined['box_ap']:.1f}" in capsys.readouterr().out

    ground_truth = COCO(shapes.val)
    for annotation in ground_truth.anns.values():
        annotation["bbox"] = toBbox(annotation["segmentation"]).tolist()
    oracle = COCOeval(ground_truth, ground_truth.loadRes(str(tmp_path / "results.json")), "bbox")
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    assert [refined[f"box_ap{iou}"] for iou in ("", 50, 75)] == pytest.approx(100 * oracle.stats[:3])

    path, masks = str(dataset.paths[0]), dataset.rasterize_masks(0)
    points = extreme_points(dataset.polygons[dataset.get_object_range(0)])
    refined_masks = predictor.refine(path, points)
    assert mask_iou(refined_masks, masks).diagonal().min() > 0.8
    assert mask_iou(rasterize_rle(octagon(points), masks.size), masks).diagonal().max() < 0.8
    assert mask_iou(predictor.refine(path, points[0].flip(0).tolist()), refined_masks[0]) > 0.99
    assert len(predictor.refine(path, points[:0])) == 0

    options = ["--masks", "octagon", "--score-threshold", "0.05", "--out", str(tmp_path / "p")]
    assert main(["predict", str(run.directory), path, *options]) == 0
    assert len(json.loads((tmp_path / "p/results.json").read_text())) >= len(masks)


def test_invalid_refine_and_export_calls_raise(tiny, tmp_path):
    image, clicks = torch.zeros(3, 20, 60), [[30, 2], [5, 9], [30, 18], [55, 9]]
    train(out=tmp_path / "contour", steps=1, **tiny)
    with pytest.raises(ValueError, match=r"the contour model has no refiner"):
        load(tmp_path / "contour").refine(image, clicks)

    train(out=tmp_path / "run", model="extremenet", steps=1, **tiny)
    with pytest.raises(ValueError, match=r"cannot export .* extremenet model has no ONNX export"):
        export_onnx(tmp_path / "run", tmp_path / "model.onnx")
    predictor = load(tmp_path / "run")
    with pytest.raises(ValueError, match=r"shape \[4, 2\] or \[N, 4, 2\], not \[3, 2\]"):
        predictor.refine(image, clicks[:3])
    for points in ([click[::-1] for click in clicks], [[float("nan"), 0]] * 4):
        with pytest.raises(ValueError, match="60 wide and 20 high"):
            predictor.refine(image, points)
    assert predictor.refine(image, [[0, 0]] * 4).size == (20, 60)


def test_peak_count_follows_object_density(shapes, tmp_path):
    sparse = resolve_config(read_coco(shapes.images, shapes.val), CPU, {"model": "extremenet"})
    write_shapes(tmp_path, tmp_path / "crowd.json", 1, side=256, radii=(4, 6))
    crowd = json.loads((tmp_path / "crowd.json").read_text())
    crowd["annotations"][0]["segmentation"] = [
        [0, 0, 200, 0, 200, 200]
    ]  # so that one window contains every object
    (tmp_path / "crowd.json").write_text(json.dumps(crowd))
    dataset = read_coco(tmp_path, tmp_path / "crowd.json")
    assert sparse.peaks == 40
    assert resolve_config(dataset, CPU, {"model": "extremenet"}).peaks == 2 * len(crowd["annotations"]) > 400
    assert resolve_config(dataset, CPU, {"model": "extremenet", "peaks": 7}).peaks == 7


def test_paper_recipe(shapes):
    config = resolve_config(
        read_coco(shapes.images, shapes.val), CPU, {"model": "extremenet", "recipe": "paper"}
    )
    assert (config.backbone, config.crop, config.batch_size, config.peaks) == ("hourglass104", 511, 24, 40)
    assert (config.ghosts, config.soft_nms, config.group_window) == ("contained", True, 0)


def test_released_run_predictions_are_unchanged():
    directory = Path(__file__).parent / "format_1"  # never regenerated: see test_format.py
    prediction = load(directory / "extremenet", "cpu", score_threshold=0.3).predict(directory / "image.png")
    assert prediction.labels.tolist() == [0, 0]
    assert prediction.scores.tolist() == pytest.approx([0.6012, 0.5295], abs=1e-3)
    assert prediction.masks.areas().tolist() == pytest.approx([298, 331], abs=2)
