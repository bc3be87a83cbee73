"""Selects a run's score threshold on a bounded sample of images."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from cpseg_fast.data.dataset import Dataset
from cpseg_fast.engine.inference.prediction import Prediction
from cpseg_fast.engine.inference.predictor import Predictor
from cpseg_fast.engine.inference.stitching import concatenate_detections, select_detections
from cpseg_fast.engine.inference.tiles import Tile, sample_tiles
from cpseg_fast.engine.reporting.coco_eval import Comparison, merge_comparisons
from cpseg_fast.engine.reporting.comparison import ImageComparer
from cpseg_fast.engine.reporting.f1 import F1Curve
from cpseg_fast.engine.run import Run

MIN_SAMPLE_IMAGES, MAX_SAMPLE_IMAGES = 8, 128
SAMPLE_PIXELS = 1 << 23  # after resizing
SAMPLE_TILE_SIZE = 512
MAX_TIME_FRACTION = 0.02  # of the training time


@dataclass
class ThresholdSelector:
    """Updates the score threshold in the `config.json` of `run`. It uses no collective operation."""

    run: Run
    predictor: Predictor
    dataset: Dataset
    is_main_process: bool
    next_update_time: float = -math.inf

    def update_if_due(self) -> None:
        """Update the threshold, unless that would exceed `MAX_TIME_FRACTION`."""
        if time.monotonic() >= self.next_update_time:
            self.update_threshold()

    def update_threshold(self) -> None:
        """Select and store the threshold of the current weights. The model returns to training mode."""
        if self.run.calibration.is_threshold_fixed or not self.is_main_process:
            return
        start_time = time.monotonic()
        if comparisons := self._compare_sample():
            self.store_threshold(
                F1Curve.from_comparison(merge_comparisons(comparisons)[0]).select_threshold()
            )
        self.predictor.model.train()
        self.next_update_time = start_time + (time.monotonic() - start_time) / MAX_TIME_FRACTION

    def store_threshold(self, score_threshold: float) -> None:
        self.run.calibration.score_threshold = score_threshold
        self.run.save()

    def _compare_sample(self) -> list[Comparison]:
        """Under `minutes`, stop after `MAX_TIME_FRACTION` of them. Under `steps`, the sample is fixed."""
        config, dataset, scales = self.run.config, self.dataset, self.run.calibration.image_scales
        image_pixels = dataset.sizes.prod(1).mean() * (scales[1] if scales else 1) ** 2
        count = int(np.clip(SAMPLE_PIXELS / image_pixels, MIN_SAMPLE_IMAGES, MAX_SAMPLE_IMAGES))
        count = min(count, config.steps or count)
        deadline = time.monotonic() + (60 * config.minutes * MAX_TIME_FRACTION or math.inf)
        images = dataset.sample_image_indices(count, among=dataset.image_index)
        comparer, comparisons = ImageComparer(dataset, self.predictor.classes), []
        for image in np.random.default_rng(0).permutation(images).tolist():
            with suppress(ValueError):  # the loader and validation report unreadable images
                comparisons.append(self._compare_tiles(comparer, image, SAMPLE_PIXELS / len(images)))
            if comparisons and time.monotonic() > deadline:
                break
        return comparisons

    def _compare_tiles(self, comparer: ImageComparer, image: int, max_pixels: float) -> Comparison:
        """Compare all of a small image, or tiles with objects that total about `max_pixels`."""
        dataset, predictor = self.dataset, self.predictor
        tiled = predictor.detector.tile_image(dataset.decode_image(image), predictor.get_min_score())
        layout, resize_info = tiled.layout, tiled.resize_info
        tiles = [Tile.from_box([0, 0, *resize_info.original_size[::-1]], resize_info)]
        if layout.needs_tiles(resize_info) or math.prod(resize_info.input_size) > 2 * max_pixels:
            size = min(max(SAMPLE_TILE_SIZE, 3 * layout.overlap), layout.size)
            boxes = dataset.polygons[dataset.get_object_range(image)].boxes().numpy()
            tiles = [
                tile for tile in layout.plan_tiles(resize_info, size) if tile.contains_centers(boxes).any()
            ]
            tiles = sample_tiles(tiles, math.ceil(max_pixels / size**2))
        masks, scores, labels, _ = concatenate_detections(
            [
                select_detections(part, tile.contains_centers(part.masks.boxes().numpy()))
                for tile, part in tiled.detect_in_tiles(tiles)
            ]
        )
        prediction = Prediction(masks, scores, labels, masks.boxes())
        return comparer.compare_image(image, prediction, partial(_is_in_cores, tiles)).masks


def _is_in_cores(tiles: Sequence[Tile], boxes: np.ndarray) -> np.ndarray:
    return np.any([tile.contains_centers(boxes) for tile in tiles], 0)
