import numpy as np
import pycocotools.mask
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from cpseg_fast import RLE
from cpseg_fast.engine.inference import overlaps
from cpseg_fast.engine.reporting import coco_eval
from cpseg_fast.engine.reporting.f1 import F1Curve


def make_random_index(rng, crowd_fraction):
    """Boxes on a coarse grid, so that IoUs and scores tie, and areas fall on the ranges' ends."""
    count = rng.choice([0, 3, 120])
    boxes = np.hstack([16.0 * rng.integers(2, size=(count, 2)), 16.0 * rng.integers(1, 8, size=(count, 2))])
    boxes[:, :2] += 128 * rng.integers(2, size=(count, 2))  # four clusters, which are disjoint
    index = COCO()
    index.dataset = {
        "images": [{"id": i, "height": 256, "width": 256} for i in range(2)],
        "categories": [{"id": i} for i in range(2)],
        "annotations": [
            {"id": n, "image_id": rng.integers(2), "category_id": rng.integers(2), "score": rng.integers(4)}
            | {"bbox": box.tolist(), "area": box[2] * box[3], "iscrowd": int(rng.random() < crowd_fraction)}
            | {"segmentation": pycocotools.mask.frPyObjects(box[None], 256, 256)[0]}
            for n, box in enumerate(boxes, 1)
        ],
    }
    index.createIndex()
    return index


def make_comparison(targets, detections, iou_type):
    def get_column(rows, name, dtype):
        return np.array([row[name] for row in rows], dtype)

    crowd, sets = get_column(targets, "iscrowd", bool), (detections, targets)
    if iou_type == "segm":
        masks = [RLE.from_coco([row["segmentation"] for row in rows]) for rows in sets]
        pairs = overlaps.find_mask_overlaps(*masks, 0.5, crowd=crowd)
    else:
        boxes = [get_column(rows, "bbox", float).reshape(-1, 4) for rows in sets]
        pairs = overlaps.find_box_overlaps(*boxes, 0.5, crowd)
    labels, target_labels = (get_column(rows, "category_id", int) for rows in sets)
    areas, target_areas = (get_column(rows, "area", float) for rows in sets)
    return coco_eval.Comparison(
        coco_eval.DetectionRows(get_column(detections, "score", float), labels, areas, labels >= 0),
        coco_eval.TargetRows(target_labels, target_areas, crowd),
        pairs.select_pairs(labels[pairs.first_index] == target_labels[pairs.second_index]),
    )


@given(
    st.integers(0, 10**6),
    st.sampled_from(["segm", "bbox"]),
    st.sampled_from([[1000], [2, 9, 1000]]),
)
@settings(max_examples=60)
def test_precisions_and_f1_equal_cocoeval(seed, iou_type, max_detections):
    rng = np.random.default_rng(seed)
    indexes = make_random_index(rng, crowd_fraction=0.15), make_random_index(rng, crowd_fraction=0)
    parts = [make_comparison(*(index.imgToAnns[i] for index in indexes), iou_type) for i in range(2)]
    comparison, ranks = coco_eval.merge_comparisons(parts)
    actual = coco_eval.compute_precisions(comparison, [ranks < limit for limit in max_detections], 2)
    oracle = COCOeval(*indexes, iou_type)
    oracle.params.maxDets = max_detections
    oracle.evaluate()
    oracle.accumulate()
    np.testing.assert_array_equal(actual, oracle.eval["precision"])

    true_count = detection_count = target_count = 0
    for entry in oracle.evalImgs:
        if entry and entry["aRng"] == oracle.params.areaRng[0]:
            is_counted = (np.array(entry["dtScores"]) > 1) & ~entry["dtIgnore"][0].astype(bool)
            true_count += (entry["dtMatches"][0][is_counted] > 0).sum()
            detection_count += is_counted.sum()
            target_count += (entry["gtIgnore"] == 0).sum()
    assert F1Curve.from_comparison(comparison).compute_metrics(1) == {
        "precision": 100 * true_count / max(detection_count, 1),
        "recall": 100 * true_count / max(target_count, 1),
        "f1": 200 * true_count / max(detection_count + target_count, 1),
        "score_threshold": 1,
    }


@given(st.integers(0, 10**6), st.sampled_from([0, 0.001, 0.05]))
@settings(max_examples=20)
def test_overlaps_of_similar_masks_equal_pycocotools(seed, noise_fraction):
    """Ellipses have one run in each column, and noise breaks the pairing of two masks' runs."""
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:60, :150]
    center_x, center_y, radius_x, radius_y = rng.uniform([60, 20, 3, 1], [90, 40, 90, 30], (8, 4)).T[
        ..., None, None
    ]
    dense = np.hypot((x - center_x) / radius_x, (y - center_y) / radius_y) < 1
    dense ^= rng.random(dense.shape) < noise_fraction
    encoded = pycocotools.mask.encode(np.asfortranarray(dense.transpose(1, 2, 0), np.uint8))
    masks, actual = RLE.from_coco(encoded), np.zeros((8, 8))
    first_index, second_index, ious = overlaps.find_mask_overlaps(masks, masks, 1e-9)
    actual[first_index, second_index] = ious
    np.testing.assert_array_equal(actual, pycocotools.mask.iou(encoded, encoded, [0] * 8))
