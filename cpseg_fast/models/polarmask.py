"""PolarMask (Xie et al., 2020): the contour model with fixed rays and no semantic map."""

from typing import Any, ClassVar

from cpseg_fast.config import Config
from cpseg_fast.models.contour import ContourModel


class PolarMaskModel(ContourModel):
    DEFAULT_SETTINGS: ClassVar[dict[str, Any]] = {"offsets": False, "semantic": False}
    PAPER_SETTINGS: ClassVar[dict[str, Any]] = {
        **ContourModel.PAPER_SETTINGS,
        "freeze_stem": True,
        "batch_size": 16,
        "learning_rate": 0.01,
        "steps": 88_716,  # 12 epochs of COCO's 118,287 images
        "milestones": (8 / 12, 11 / 12),
        "max_candidates": 5000,
        "max_detections": 100,
    }

    def __init__(self, config: Config, class_count: int) -> None:
        if config.offsets or config.semantic:
            raise ValueError("polarmask has no offsets or semantic map: use the contour model for those")
        super().__init__(config, class_count)


MODEL_CLASS = PolarMaskModel
