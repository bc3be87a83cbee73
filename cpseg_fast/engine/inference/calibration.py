"""What training measures for prediction. A run stores it in `config.json`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cpseg_fast.config import Config
from cpseg_fast.data.dataset import Dataset

DEFAULT_SCORE_THRESHOLD = 0.3
OBJECT_LENGTH_QUANTILE = 0.999


@dataclass
class Calibration:
    """The prediction defaults of a run. Training updates `score_threshold` in place."""

    score_threshold: float = DEFAULT_SCORE_THRESHOLD  # of `predict`; `Config.score_threshold` is that of AP
    is_threshold_fixed: bool = False  # the user passed `score_threshold` to `train`
    object_length: float = 0.0  # the longer side of the largest objects, in input pixels
    # The minimum, median and maximum resize factor of the training images. Format 1 has none.
    image_scales: list[float] = field(default_factory=list)

    @classmethod
    def from_dataset(cls, dataset: Dataset, config: Config, overrides: dict[str, Any]) -> "Calibration":
        """Measure the training data of a new run, whose settings from the user are `overrides`."""
        scales = dataset.compute_input_sizes(config).max(1) / dataset.sizes.max(1)
        boxes = dataset.polygons.boxes().numpy()
        lengths = (boxes[:, 2:] - boxes[:, :2]).max(1) * scales[dataset.image_index.numpy()]
        return cls(
            overrides.get("score_threshold", DEFAULT_SCORE_THRESHOLD),
            "score_threshold" in overrides,
            float(np.quantile(lengths[~dataset.crowd.numpy()], OBJECT_LENGTH_QUANTILE, method="higher")),
            np.quantile(scales, [0, 0.5, 1], method="higher").tolist(),
        )

    @classmethod
    def from_config(cls, config: Config) -> "Calibration":
        """Return the defaults of a format-1 run, whose coarsest level covers its objects."""
        is_fixed = config.score_threshold != Config.score_threshold
        length = max(2 * config.reach * config.strides[-1], config.group_window / 2)
        return cls(config.score_threshold if is_fixed else DEFAULT_SCORE_THRESHOLD, is_fixed, length, [])
