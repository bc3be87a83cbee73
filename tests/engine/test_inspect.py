import json
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from PIL import Image

from cpseg_fast import mask_iou
from cpseg_fast.config import Config
from cpseg_fast.data.coco import read_coco
from cpseg_fast.engine.inspect import inspect_dataset
from cpseg_fast.engine.reporting.upper_bounds import get_model_advice
from tests.data.scenes import get_outline


def test_only_fusion_can_express_rings(shapes, tmp_path):
    report = inspect_dataset(read_coco(shapes.images, shapes.val), tmp_path, recipe="small")
    assert json.loads((tmp_path / "report.json").read_text()) == report
    assert (tmp_path / "worst.png").exists()
    assert 20 <= report["size"]["p50"] <= 26
    rings = {name: bound["mask_ap_by_class"]["ring"] for name, bound in report["ceilings"].items()}
    # A ring fills 0.7 of its disc, which passes four or five of AP's ten thresholds.
    assert 30 < rings["rays"] <= 50
    assert 30 < rings["sectors"] <= 50
    assert rings["sectors, fused"] == pytest.approx(100)


def test_mosaic_does_not_compute_all_pairs_iou(tmp_path, monkeypatch):
    Image.new("L", (400, 300)).save(tmp_path / "mosaic.png")
    squares = [[x, y, x + 6, y, x + 6, y + 6, x, y + 6] for x in range(2, 400, 10) for y in range(2, 300, 10)]
    document = {
        "images": [{"id": 1, "file_name": "mosaic.png", "width": 400, "height": 300}],
        "categories": [{"id": 1, "name": "cell"}],
        "annotations": [
            {"id": number, "image_id": 1, "category_id": 1, "segmentation": [square]}
            for number, square in enumerate(squares)
        ],
    }
    (tmp_path / "mosaic.json").write_text(json.dumps(document))
    pair_counts = []

    def count_pairs(iou):
        return lambda a, b, *crowd: pair_counts.append(len(a) * len(b)) or iou(a, b, *crowd)

    monkeypatch.setattr("cpseg_fast.engine.reporting.upper_bounds.mask_iou", count_pairs(mask_iou))
    report = inspect_dataset(read_coco(tmp_path, tmp_path / "mosaic.json"), tmp_path, recipe="small")
    assert report["ceilings"]["sectors"]["mean_iou"] == report["ceilings"]["sectors"]["mask_ap"] / 100 == 1
    assert max(pair_counts) < len(squares) ** 2 / 10


def write_objects(directory, pixels, outlines_by_class):
    tifffile.imwrite(directory / "a.tif", pixels, metadata={"axes": "CYX"}, photometric="minisblack")
    document = {
        "images": [{"id": 1, "file_name": "a.tif"}],
        "categories": [{"id": name, "name": name} for name in outlines_by_class],
        "annotations": [
            {"image_id": 1, "category_id": name, "segmentation": [outline]}
            for name, outlines in outlines_by_class.items()
            for outline in outlines
        ],
    }
    (directory / "a.json").write_text(json.dumps(document))
    return read_coco(directory, directory / "a.json")


def test_class_that_resizing_erases_has_low_bound(tmp_path):
    outlines = {"large": [get_outline((10, 10, 330, 330))], "small": [get_outline((353, 353, 369, 369))]}
    pixels = np.random.default_rng(0).integers(0, 4096, (2, 400, 400), np.uint16)
    report = inspect_dataset(write_objects(tmp_path, pixels, outlines), tmp_path, recipe="small", scale=0.1)
    for name in ("sectors, fused", "dense masks"):
        bounds = report["ceilings"][name]["mask_ap_by_class"]
        assert bounds["large"] > 80 and bounds["small"] < 40
    assert report["size_by_class"]["small"]["input_p50"] == pytest.approx(1.6, abs=0.1)
    assert any("class small" in warning for warning in report["warnings"])


def test_condinst_is_advised_only_if_fusion_cannot_separate_objects(shapes, tmp_path):
    # Each L lies in the corner of the next, so its contour covers its neighbors of the same class.
    corners = [[k, k, 60, k, 60, k + 5, k + 5, k + 5, k + 5, 60, k, 60] for k in range(2, 40, 6)]
    nested = write_objects(tmp_path, np.zeros((2, 64, 64), np.uint8), {"corner": corners})
    config = Config(scale=1, short_side=0, long_side=0, map_stride=1)
    assert "--model condinst" in get_model_advice(nested, config)[0]
    assert get_model_advice(nested, replace(config, model="condinst")) == []
    isolated = read_coco(shapes.images, shapes.val)
    assert get_model_advice(isolated, config) == []
    assert get_model_advice(isolated, replace(config, model="polarmask", semantic=False, offsets=False))
