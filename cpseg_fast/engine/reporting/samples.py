"""The sample overlays in a run directory."""

import math
import warnings
from typing import NamedTuple

import numpy as np
from torch import Tensor

from cpseg_fast.config import Config
from cpseg_fast.data.channels import select_channels
from cpseg_fast.data.dataset import Dataset
from cpseg_fast.engine.inference.prediction import Prediction
from cpseg_fast.engine.inference.predictor import Predictor
from cpseg_fast.engine.reporting.writers import write_overlay
from cpseg_fast.engine.run import SAMPLE_FILES, Run

MAX_SAMPLE_SIDE = 1024  # after resizing; predicting whole mosaics would use up a short run's time


class Sample(NamedTuple):
    """The region of an image that one overlay shows."""

    number: int
    dataset: Dataset
    image: int
    top: int
    left: int
    height: int
    width: int

    def predict_region(self, predictor: Predictor) -> tuple[Tensor, Prediction] | None:
        """Return the region and its prediction, or None for an image that training or validation rejects."""
        try:
            values = self.dataset.decode_image(self.image)
            select_channels(values, predictor.model.config)
        except ValueError:
            return None
        region = values.narrow(1, self.top, self.height).narrow(2, self.left, self.width)
        with warnings.catch_warnings():  # the validation line reports exceeded limits
            warnings.filterwarnings("ignore", r"\w+ (dropped detections|cut an object)")
            return region, predictor.predict(region)

    def save_overlay(self, run: Run, predictor: Predictor) -> None:
        if result := self.predict_region(predictor):
            path = run.directory / SAMPLE_FILES[self.number - 1]
            write_overlay(path, *result, predictor.classes, run.config.channels)


def select_samples(dataset: Dataset, config: Config) -> list[Sample]:
    """Return regions around each image's first object, or whole images if `config` fixes a side."""
    samples, has_fixed_side = [], config.long_side or config.short_side
    for number, image in enumerate(dataset.sample_image_indices(len(SAMPLE_FILES)), 1):
        size = np.array(dataset.get_image_size(image))
        region_size = size if has_fixed_side else size.clip(max=math.ceil(MAX_SAMPLE_SIDE / config.scale))
        centers = dataset.polygons[dataset.get_object_range(image)].centroids().numpy()[:, ::-1]
        corner = ((centers[0] if len(centers) else size / 2) - region_size / 2).clip(0, size - region_size)
        samples.append(Sample(number, dataset, image, *map(int, (*corner, *region_size))))
    return samples
