"""The metrics of `eval` and validation, and their printed summaries."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from cpseg_fast import RLE
from cpseg_fast.data.dataset import Dataset
from cpseg_fast.engine.inference.prediction import CocoResult
from cpseg_fast.engine.reporting.coco_eval import (
    Comparison,
    DetectionRows,
    compute_precisions,
    merge_comparisons,
)
from cpseg_fast.engine.reporting.comparison import ImageComparer, ImageComparison
from cpseg_fast.engine.reporting.f1 import F1Curve
from cpseg_fast.engine.reporting.limits import format_limit_report

COCO_MAX_DETECTIONS = 100  # of one class in one image, that COCO's AP counts

type Metrics = dict[str, Any]


def compute_metrics(
    dataset: Dataset, comparisons_by_image: Mapping[int, ImageComparison], score_threshold: float | None
) -> Metrics:
    """Return COCO's metrics, and F1 at `score_threshold`, or at the best threshold if that is None.

    Metrics range from 0 to 100, and a size or class without objects gets None. If `COCO_MAX_DETECTIONS`
    changes any AP, or an image has more objects than that, each AP has a counterpart `<name>_uncapped`.
    """
    masks, boxes = zip(*_sort_by_image_id(dataset, comparisons_by_image), strict=True)
    metrics, comparison = _compute_ap(masks, dataset.classes)
    if boxes[0]:
        metrics |= {
            name.replace("mask_", "box_"): value
            for name, value in _compute_ap(boxes, dataset.classes)[0].items()
            if name.removesuffix("_uncapped") in ("mask_ap", "mask_ap50", "mask_ap75")
        }
    curve = F1Curve.from_comparison(comparison)
    return metrics | curve.compute_metrics(
        curve.select_threshold() if score_threshold is None else score_threshold
    )


def compute_mask_ap(dataset: Dataset, results: list[CocoResult], images: Iterable[int]) -> Metrics:
    """Return the mask APs of `compute_metrics` on `images`, for `results` in COCO's format."""
    labels = {category_id: label for label, category_id in enumerate(dataset.category_ids)}
    results_by_id = defaultdict(list)
    for result in results:
        results_by_id[result["image_id"]].append(result)
    comparer, comparisons = ImageComparer(dataset, dataset.classes), {}
    for image in images:
        entries = results_by_id[dataset.image_ids[image]]
        masks = RLE.from_coco([entry["segmentation"] for entry in entries])
        areas = [
            entry["bbox"][2] * entry["bbox"][3] if "bbox" in entry else area
            for entry, area in zip(entries, masks.areas().tolist(), strict=True)
        ]
        rows = DetectionRows(
            scores=np.array([entry["score"] for entry in entries], float),
            labels=np.array([labels[entry["category_id"]] for entry in entries], int),
            areas=np.array(areas, float),
            is_primary=np.ones(len(entries), bool),
        )
        comparisons[image] = comparer.compare_rows(image, masks, rows).masks
    return _compute_ap(_sort_by_image_id(dataset, comparisons), dataset.classes)[0]


def format_metrics(metrics: Metrics) -> str:
    """Return the summary that `eval` prints."""
    templates = {
        "mask_ap": "Mask AP {mask_ap:.1f}, AP50 {mask_ap50:.1f}, AP75 {mask_ap75:.1f}, "
        "counting the best {max_detections} detections of a class in an image, as COCO does",
        "mask_ap_uncapped": "Without the cap, AP is {mask_ap_uncapped:.1f}, "
        "AP50 {mask_ap50_uncapped:.1f}, AP75 {mask_ap75_uncapped:.1f}",
        "box_ap": "Box AP {box_ap:.1f}, AP50 {box_ap50:.1f}, AP75 {box_ap75:.1f}",
        "box_ap_uncapped": "Without the cap, box AP is {box_ap_uncapped:.1f}",
        "f1": "Above score {score_threshold:g}: precision {precision:.1f}, recall {recall:.1f}, F1 {f1:.1f}",
    }
    lines = [template.format(**metrics) for name, template in templates.items() if name in metrics]
    lines = lines or ["The file has no objects to score against, so only results.json was written"]
    return "\n".join(lines + format_limit_report(metrics.get("exceeded_limits", {})))


def format_validation_metrics(metrics: Metrics) -> str:
    """Return the line that `train` prints: mask AP, F1 and each limit that affected them."""
    text = "validation mask AP {mask_ap:.1f}"
    if "mask_ap_uncapped" in metrics:
        text += " with COCO's cap of {max_detections} detections, {mask_ap_uncapped:.1f} uncapped"
    if "f1" in metrics:
        text += ", F1 {f1:.1f} above score {score_threshold:g}"
    return "; ".join([text.format(**metrics), *format_limit_report(metrics.get("exceeded_limits", {}))])


def _sort_by_image_id[T](dataset: Dataset, values_by_image: Mapping[int, T]) -> list[T]:
    """COCOeval ranks detections of equal score by image id."""
    ids = dataset.image_ids
    return [
        values_by_image[i] for i in sorted(values_by_image, key=lambda i: (isinstance(ids[i], str), ids[i]))
    ]


def _compute_ap(comparisons: Sequence[Comparison], classes: list[str]) -> tuple[Metrics, Comparison]:
    """Return the APs of the images' `comparisons`, and the merged comparison."""
    comparison, ranks = merge_comparisons(comparisons)
    is_within_cap = ranks < COCO_MAX_DETECTIONS
    selections = [is_within_cap] if is_within_cap.all() else [is_within_cap, np.ones_like(is_within_cap)]
    precisions = compute_precisions(comparison, selections, len(classes))
    summaries = [_summarize_precisions(precisions[..., index], classes) for index in range(len(selections))]
    metrics, uncapped = summaries[0], summaries[-1]
    max_target_count = max(np.bincount(part.targets.labels).max(initial=0) for part in comparisons)
    if metrics != uncapped or max_target_count > COCO_MAX_DETECTIONS:
        metrics |= {f"{name}_uncapped": value for name, value in uncapped.items()}
    return metrics | {"max_detections": COCO_MAX_DETECTIONS}, comparison


def _summarize_precisions(precisions: np.ndarray, classes: list[str]) -> Metrics:
    """`precisions` has shape [IoU threshold, recall, class, size range]."""
    means = precisions.mean(1)  # a class and size range is undefined at every recall or at none
    sizes = enumerate(["small", "medium", "large"], 1)
    class_means = means[..., 0].mean(0).tolist()
    return {
        "mask_ap": _compute_mean_percent(means[..., 0]),
        "mask_ap50": _compute_mean_percent(means[0, :, 0]),
        "mask_ap75": _compute_mean_percent(means[5, :, 0]),
        **{f"mask_ap_{size}": _compute_mean_percent(means[..., index]) for index, size in sizes},
        "mask_ap_by_class": {
            name: 100 * mean if mean >= 0 else None for name, mean in zip(classes, class_means, strict=True)
        },
    }


def _compute_mean_percent(precisions: np.ndarray) -> float | None:
    """COCOeval marks undefined precisions with -1."""
    is_defined = precisions >= 0
    return float(100 * precisions[is_defined].mean()) if is_defined.any() else None
