"""Compares one image's detections with its annotations. The result is small, and holds no masks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpseg_fast import RLE
from cpseg_fast.data.dataset import Dataset
from cpseg_fast.engine.inference.overlaps import (
    find_box_overlaps,
    find_mask_overlaps,
    find_primary_detections,
)
from cpseg_fast.engine.inference.prediction import Prediction
from cpseg_fast.engine.reporting.coco_eval import IOU_THRESHOLDS, Comparison, DetectionRows, TargetRows
from cpseg_fast.structures.rle import make_rle


class ImageComparison(NamedTuple):
    masks: Comparison
    boxes: Comparison | None


@dataclass
class ImageComparer:
    """Compares detections whose labels index `classes` with `dataset`. Classes are matched by name."""

    dataset: Dataset
    classes: Sequence[str]
    compares_boxes: bool = False
    min_f1_score: float = 0.0  # F1 will not be measured at a lower threshold

    def __post_init__(self) -> None:
        labels = {name: label for label, name in enumerate(self.dataset.classes)}
        self.dataset_labels = np.array([labels.get(name, -1) for name in self.classes])
        image_index = self.dataset.scoring.image_index
        self.record_starts = image_index.searchsorted(np.arange(len(self.dataset) + 1)).tolist()

    def compare_image(
        self,
        image: int,
        prediction: Prediction,
        select_targets: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> ImageComparison:
        """`select_targets` maps the annotations' boxes [M,4] to bool [M]. The others count as crowds."""
        masks, scores, labels = prediction.masks, prediction.scores.numpy(), prediction.labels.numpy()
        is_primary, boxes = scores > self.min_f1_score, _convert_to_coco(prediction.boxes)
        if len(self.classes) > 1:
            count = int(is_primary.sum())  # the rows are in descending score order
            starts = masks.starts.numpy()[: count + 1]
            views = masks.bounds.numpy()[: starts[-1]], starts
            confident = make_rle(list(map(torch.from_numpy, views)), masks.size)
            is_primary[:count] = find_primary_detections(confident, labels[:count])
        labels = self.dataset_labels[labels]
        if not (is_known := labels >= 0).all():
            masks = masks[is_known]
            scores, labels, boxes, is_primary = (x[is_known] for x in (scores, labels, boxes, is_primary))
        # `COCO.loadRes` takes a result's area from its box.
        rows = DetectionRows(scores, labels, boxes[:, 2] * boxes[:, 3], is_primary)
        return self.compare_rows(image, masks, rows, select_targets)

    def compare_rows(
        self,
        image: int,
        masks: RLE,
        detections: DetectionRows,
        select_targets: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> ImageComparison:
        """Like `compare_image`, for `detections` that have the dataset's labels."""
        records = self.dataset.scoring
        rows = slice(*self.record_starts[image : image + 2])
        target_masks, (mask_rows,) = self.dataset.rasterize_masks(image), records.has_pixels[rows].nonzero()
        labels, areas, crowd = records.labels[rows], records.areas[rows], records.crowd[rows]
        overlaps = find_mask_overlaps(
            masks,
            target_masks,
            IOU_THRESHOLDS[0],
            labels=(detections.labels, labels[mask_rows]),
            crowd=crowd[mask_rows],
        )
        if len(mask_rows) < len(crowd):
            overlaps = overlaps._replace(second_index=mask_rows[overlaps.second_index])

        def scatter_rows(values: np.ndarray) -> np.ndarray:
            """Annotations without pixels get zeros."""
            result = np.zeros((len(crowd), *values.shape[1:]))
            result[mask_rows] = values
            return result

        if np.isnan(areas).any():
            areas = np.where(np.isnan(areas), scatter_rows(target_masks.areas().numpy()), areas)
        if select_targets:
            crowd = crowd | ~select_targets(scatter_rows(target_masks.boxes().numpy()))
        comparison = Comparison(detections, TargetRows(labels, areas, crowd), overlaps)
        if not self.compares_boxes:
            return ImageComparison(comparison, None)

        is_invalid = np.isnan(records.boxes[rows]).any(1, keepdims=True)
        boxes = np.where(
            is_invalid, scatter_rows(_convert_to_coco(target_masks.boxes())), records.boxes[rows]
        )
        overlaps = find_box_overlaps(_convert_to_coco(masks.boxes()), boxes, IOU_THRESHOLDS[0], crowd)
        is_same_class = detections.labels[overlaps.first_index] == labels[overlaps.second_index]
        return ImageComparison(comparison, comparison._replace(overlaps=overlaps.select_pairs(is_same_class)))


def _convert_to_coco(corners: Tensor) -> np.ndarray:
    """Convert boxes [N,4] from (x0, y0, x1, y1) to float64 (x, y, width, height)."""
    boxes = corners.numpy().astype(float)
    boxes[:, 2:] -= boxes[:, :2]
    return boxes
