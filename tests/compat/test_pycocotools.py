import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cpseg_fast.compat import pycocotools as compat
from tests.generators import (
    encode_with_coco,
    make_degenerate_segmentations,
    mask_batches,
    segmentations,
    sizes,
)

boxes = st.lists(
    st.lists(st.integers(0, 300).map(lambda n: n / 10), min_size=4, max_size=4), min_size=1, max_size=5
)


def assert_matches_pycocotools(coco, name, *arguments):
    actual, expected = getattr(compat, name)(*arguments), getattr(coco, name)(*arguments)
    assert type(actual) is type(expected)
    if isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        assert actual == expected


@given(segmentations, sizes)
def test_frpyobjects_polygons(coco, shapes, size):
    assert_matches_pycocotools(coco, "frPyObjects", shapes[0], *size)
    assert_matches_pycocotools(
        coco, "frPyObjects", [[*part, 1.0] for part in shapes[0]] + [[1, 1, 9, 9]], *size
    )
    assert_matches_pycocotools(coco, "frPyObjects", [np.float32(part) for part in shapes[0]], *size)


@given(boxes, sizes)
def test_frpyobjects_boxes(coco, rows, size):
    assert_matches_pycocotools(coco, "frPyObjects", np.array(rows), *size)


@given(st.lists(st.integers(0, 40), min_size=1, max_size=9))
def test_frpyobjects_uncompressed_counts(coco, counts):
    entry = {"size": [sum(counts), 1], "counts": counts}
    assert_matches_pycocotools(coco, "frPyObjects", entry, *entry["size"])
    assert_matches_pycocotools(coco, "frPyObjects", [entry, entry], *entry["size"])


@given(mask_batches())
def test_mask_functions_match_pycocotools(coco, masks):
    pixels, rles = (
        np.asfortranarray(masks.permute(1, 2, 0).numpy().astype(np.uint8)),
        encode_with_coco(coco, masks),
    )
    assert_matches_pycocotools(coco, "encode", pixels)
    assert_matches_pycocotools(coco, "encode", pixels[:, :, 0])
    assert compat.encode(np.ascontiguousarray(pixels[::-1]).astype(bool)[::-1]) == rles
    for name in ("decode", "area", "toBbox"):
        assert_matches_pycocotools(coco, name, rles)
        assert_matches_pycocotools(coco, name, rles[0] | {"counts": rles[0]["counts"].decode()})
    assert compat.decode(rles).flags.f_contiguous
    assert_matches_pycocotools(coco, "merge", rles)
    assert_matches_pycocotools(coco, "merge", rles, 1)


@given(mask_batches((7, 9)), mask_batches((7, 9)), mask_batches())
def test_mask_iou_and_mixed_sizes(coco, a, b, other):
    a, b, other = encode_with_coco(coco, a), encode_with_coco(coco, b), encode_with_coco(coco, other)
    assert_matches_pycocotools(coco, "iou", a, b, [n % 2 for n in range(len(b))])
    assert_matches_pycocotools(coco, "iou", a + other + b, b + other, [n % 2 for n in range(len(b + other))])
    assert_matches_pycocotools(coco, "area", a + other + b)
    assert_matches_pycocotools(coco, "toBbox", a + other + b)


@given(boxes, boxes)
def test_box_iou(coco, a, b):
    assert_matches_pycocotools(coco, "iou", a, b, [n % 2 for n in range(len(b))])
    assert_matches_pycocotools(coco, "iou", np.array(a), np.array(b), [0] * len(b))


def test_empty_lists(coco):
    for name in ("merge", "area", "toBbox"):
        assert_matches_pycocotools(coco, name, [])
    assert_matches_pycocotools(coco, "iou", [], [[0, 0, 1, 1]], [0])
    assert_matches_pycocotools(coco, "encode", np.zeros((3, 4, 0), np.uint8, order="F"))


def test_invalid_arguments_raise():
    rle = compat.encode(np.ones((2, 2), np.uint8))
    with pytest.raises(ValueError, match="entry 1: counts"):
        compat.decode([rle, rle | {"counts": b"09"}])
    with pytest.raises(ValueError, match="bimask must be"):
        compat.encode(np.ones((2, 2)))
    with pytest.raises(ValueError, match="pyiscrowd"):
        compat.iou([rle], [rle], [0, 0])
    with pytest.raises(TypeError, match="both"):
        compat.iou([rle], [[0, 0, 1, 1]], [0])


@pytest.mark.parametrize("iou_type", ["segm", "bbox"])
def test_cocoeval_metrics_are_identical(coco, monkeypatch, iou_type):
    from pycocotools import coco as dataset
    from pycocotools import cocoeval

    size, annotations, results = (150, 200), [], []
    for n, parts in enumerate(make_degenerate_segmentations(120, size)):
        rle = coco.merge(coco.frPyObjects(parts, *size))
        identifiers = {"image_id": n % 6, "category_id": n % 5}
        geometry = {"area": float(coco.area(rle)), "bbox": coco.toBbox(rle).tolist()}
        annotations.append(
            {"id": n + 1, "segmentation": parts, "iscrowd": int(n % 11 == 0), **identifiers, **geometry}
        )
        jittered_parts = [(torch.tensor(part) + torch.randn(len(part)) * 2).tolist() for part in parts]
        detection = coco.merge(coco.frPyObjects(jittered_parts, *size))
        results.append({"segmentation": detection, "score": torch.rand(()).item(), **identifiers})

    def run_cocoeval():
        ground_truth = dataset.COCO()
        images = [{"id": n, "height": size[0], "width": size[1]} for n in range(6)]
        categories = [{"id": n} for n in range(5)]
        ground_truth.dataset = {
            "info": {},
            "images": images,
            "categories": categories,
            "annotations": copy.deepcopy(annotations),
        }
        ground_truth.createIndex()
        evaluation = cocoeval.COCOeval(ground_truth, ground_truth.loadRes(copy.deepcopy(results)), iou_type)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        return evaluation

    expected = run_cocoeval()
    monkeypatch.setattr(dataset, "maskUtils", compat)
    monkeypatch.setattr(cocoeval, "maskUtils", compat)
    actual = run_cocoeval()
    assert 0.1 < expected.stats[0] < 0.9
    np.testing.assert_array_equal(actual.eval["precision"], expected.eval["precision"])
    np.testing.assert_array_equal(actual.stats, expected.stats)
