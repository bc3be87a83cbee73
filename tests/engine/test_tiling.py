"""Tiled prediction, compared with the whole image on the stored runs, and with an ideal detector."""

import json
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cpseg_fast
from cpseg_fast.data.coco import read_coco
from cpseg_fast.engine.evaluate import evaluate_dataset
from cpseg_fast.engine.inference.scales import detect_at_better_scale, find_alternative_resizing
from cpseg_fast.engine.inference.stitching import TiledImage
from cpseg_fast.engine.inference.tiles import Tile, TileLayout
from cpseg_fast.engine.reporting.limits import format_limit_report, make_limit_report
from cpseg_fast.models import ResizeInfo
from cpseg_fast.models.base import Detections

STORED_RUNS = Path(__file__).parent / "format_1"
MOSAIC = np.tile(np.array(Image.open(STORED_RUNS / "image.png").convert("RGB")), (4, 5, 1))
LAYOUT = TileLayout(size=128, overlap=48, alignment=16, max_size=256, limits_sides=True)


def load_predictor(model="contour", **settings):
    return cpseg_fast.load(STORED_RUNS / model, "cpu", **settings)


def record_input_sizes(predictor):
    sizes = []
    predictor.model.pyramid.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape))
    return sizes


def detect_label_values(crops, resize_info):
    """An ideal detector for label images. Its score is high only for objects of about 20 input pixels."""
    for crop in crops:
        values = crop.unique()
        masks = cpseg_fast.encode_rle(crop == values[values > 0, None, None])
        boxes = masks.boxes()
        lengths = (boxes[:, 2:] - boxes[:, :2]).amax(1) / resize_info.get_ratios()[0]
        scores, order = torch.where((lengths - 20).abs() < 8, 0.9, 0.4).sort(descending=True)
        yield Detections(masks[order], scores, torch.zeros(len(order), dtype=torch.int64))


def draw_rectangles(rng, size, count, max_side):
    """Return a label image [1,H,W] of disjoint rectangles."""
    labels = np.zeros(size, np.int32)
    for value in range(1, count + 1):
        (top, left), (height, width) = rng.integers(size), rng.integers(1, max_side, 2)
        if not (region := labels[top : top + height, left : left + width]).any():
            region[:] = value
    return torch.from_numpy(labels)[None]


def get_sorted_counts(masks):
    return sorted(mask["counts"] for mask in masks.to_coco())


@given(st.integers(1, 9000), st.floats(0.05, 4), st.integers(64, 1024), st.integers(128, 900))
def test_tiles_overlap_and_cores_partition_image(length, scale, size, overlap):
    info = ResizeInfo((1, length), (1, max(1, round(length * scale))))
    spans = [tile.columns for tile in TileLayout(size, overlap, 32, size, True).plan_tiles(info)]
    ratio = info.get_ratios()[0]
    assert (spans[0].start, spans[0].core_start, spans[-1].stop, spans[-1].core_stop) == (
        0,
        0,
        length,
        length,
    )
    assert all(0 < span.input_length <= size for span in spans)
    assert all(abs(span.stop - span.start - span.input_length * ratio) <= 1 for span in spans)
    for previous, span in pairwise(spans):
        assert previous.core_stop == span.core_start
        assert previous.stop - span.start >= min(overlap, size // 2) * ratio - 2


@given(st.integers(0, 10**6), st.sampled_from([0.1, 0.9, 1]))
def test_translated_masks_equal_pasted_masks(seed, density):
    rng = np.random.default_rng(seed)
    (x0, x1), (y0, y1) = (sorted(rng.choice(side + 1, 2, replace=False)) for side in (6, 3))
    masks = torch.from_numpy(rng.random((rng.integers(4), y1 - y0, x1 - x0)) < density)
    canvas = torch.zeros(len(masks), 3, 6, dtype=torch.bool)
    canvas[:, y0:y1, x0:x1] = masks
    tile = Tile.from_box([x0, y0, x1, y1], ResizeInfo((3, 6), (3, 6)))
    actual = tile.translate_masks(cpseg_fast.encode_rle(masks), (3, 6))
    assert actual.to_coco() == cpseg_fast.encode_rle(canvas).to_coco()


@pytest.mark.parametrize(("max_side", "scale"), [(12, 1), (40, 0.8), (150, 1), (150, 1.13)])
@pytest.mark.parametrize("seed", [38, 362876, 362879])
def test_each_object_is_found_once_and_whole(seed, max_side, scale):
    image = draw_rectangles(np.random.default_rng(seed), (330, 420), 60, max_side)
    info = ResizeInfo((330, 420), (round(330 * scale), round(420 * scale)))
    detections = TiledImage(image, info, LAYOUT, detect_label_values).detect_objects(0.3)
    expected = next(detect_label_values([image], info))
    assert get_sorted_counts(detections.masks) == get_sorted_counts(expected.masks)
    assert detections.exceeded_limits == ()
    assert (detections.scores.diff() <= 0).all()


def test_object_larger_than_any_tile_is_reported():
    image = torch.zeros(1, 100, 700, dtype=torch.int32)
    image[:, 40:60, 100:500] = 1
    tiled = TiledImage(image, ResizeInfo((100, 700), (100, 700)), LAYOUT, detect_label_values)
    assert tiled.detect_objects(0.3).exceeded_limits == ("tile_size",)
    report = make_limit_report({"tile_size": 2}, load_predictor().model.config)
    assert "cut in 2 images: increase --tile-size" in format_limit_report(report)[0]
    detections = replace(tiled, layout=replace(LAYOUT, max_size=699)).detect_objects(0.3)
    assert (detections.masks.boxes().tolist(), detections.exceeded_limits) == ([[100, 40, 500, 60]], ())


@pytest.mark.parametrize("factor", [2, 8])
@pytest.mark.parametrize("is_mosaic", [True, False])
def test_scale_follows_content_of_larger_image(is_mosaic, factor):
    """The run has `long_side` 64 and was trained on images of that size."""
    scene = torch.zeros(1, 64, 64, dtype=torch.int32)
    scene[:, 20:40, 20:40] = 1
    values = torch.arange(1, factor**2 + 1, dtype=torch.int32).view(1, factor, factor)
    image = torch.kron(values, scene) if is_mosaic else torch.kron(scene, torch.ones_like(values))
    info = ResizeInfo(image.shape[1:], (64, 64))
    alternative = find_alternative_resizing(info, [1, 1, 1])
    detections = detect_at_better_scale(
        TiledImage(image, info, LAYOUT, detect_label_values), alternative, 0.3
    )
    assert detections.scores.tolist() == pytest.approx([0.9] * (factor**2 if is_mosaic else 1))


@pytest.mark.parametrize(("side", "scales"), [(80, [1, 1, 1]), (200, [0.3, 1, 1]), (999, [])])
def test_size_like_training_images_is_not_probed(side, scales):
    assert find_alternative_resizing(ResizeInfo((side, side), (64, 64)), scales) is None


@pytest.mark.parametrize("model", ["contour", "condinst", "extremenet"])
@pytest.mark.parametrize(("scale", "min_iou"), [(1.0, 0.99), (1.1, 0.85)])
def test_tiles_give_objects_of_whole_image(model, scale, min_iou):
    whole = load_predictor(model, scale=scale).predict(MOSAIC)
    predictor = load_predictor(model, scale=scale, tile_size=256)
    sizes = record_input_sizes(predictor)
    (tiled,) = predictor.predict_batch([MOSAIC], batch_size=2)
    assert len(sizes) > 1 and max(max(size[2:]) for size in sizes) <= 256
    assert len(tiled) == len(whole) >= 20
    ious, matches = cpseg_fast.mask_iou(whole.masks, tiled.masks).max(1)
    assert ious.min() > min_iou
    assert torch.equal(tiled.labels[matches], whole.labels)
    assert torch.equal(tiled.boxes, tiled.masks.boxes())


def test_large_image_is_tiled_automatically():
    predictor = load_predictor(scale=1.0)
    sizes, image = record_input_sizes(predictor), np.zeros((2100, 2100, 3), np.uint8)
    image[-len(MOSAIC) :, : MOSAIC.shape[1]] = MOSAIC
    assert len(predictor.predict(image)) >= 30
    assert max(max(size[2:]) for size in sizes) <= 1024


def test_max_detections_applies_to_whole_image():
    with pytest.warns(UserWarning, match="max_detections"):
        limited = load_predictor(tile_size=128, max_detections=25).predict(MOSAIC)
    assert limited.scores.tolist() == load_predictor(tile_size=128).predict(MOSAIC).scores[:25].tolist()


def test_refine_in_tiles_matches_whole_image():
    predictor = load_predictor("extremenet", scale=1.0)
    points = predictor.predict(MOSAIC).boxes[:, [0, 1, 0, 3, 2, 3, 2, 1]].view(-1, 4, 2)
    tiled_predictor = load_predictor("extremenet", scale=1.0, tile_size=128)
    ious = cpseg_fast.mask_iou(predictor.refine(MOSAIC, points), tiled_predictor.refine(MOSAIC, points))
    assert ious.diagonal().min() > 0.97
    assert tiled_predictor.refine(MOSAIC, points[:0]).size == MOSAIC.shape[:2]


def test_eval_in_tiles_recovers_whole_image_prediction(tmp_path):
    Image.fromarray(MOSAIC).save(tmp_path / "a.png")
    whole = load_predictor(scale=1.0)
    document = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": i, "name": name} for i, name in enumerate(whole.classes)],
        "annotations": whole.predict(MOSAIC).to_coco(1, range(len(whole.classes))),
    }
    (tmp_path / "a.json").write_text(json.dumps(document))
    dataset = read_coco(tmp_path, tmp_path / "a.json")
    metrics = evaluate_dataset(load_predictor(scale=1.0, tile_size=256), dataset, tmp_path / "out")
    assert [metrics[name] for name in ("mask_ap50", "precision", "recall")] == pytest.approx([100] * 3)


@pytest.mark.parametrize("tile_size", [0, 63, 100.5])
def test_invalid_tile_size_raises(tile_size):
    with pytest.raises((ValueError, TypeError), match="tile_size"):
        load_predictor(tile_size=tile_size)
