"""Precision, recall and F1 of what `predict` returns, and the score threshold that maximizes F1."""

from typing import NamedTuple

import numpy as np

from cpseg_fast.engine.inference.calibration import DEFAULT_SCORE_THRESHOLD
from cpseg_fast.engine.reporting.coco_eval import IOU_THRESHOLDS, Comparison, Outcome, match_detections

CANDIDATE_THRESHOLDS = np.arange(5, 100) / 100
F1_TOLERANCE = 0.01  # F1 is flat near its maximum, where the count still changes by several percent
COUNT_TOLERANCE = 0.01  # relative count errors below this are equally good


class F1Curve(NamedTuple):
    """The ascending scores of the counted detections and of the true positives, at IoU 0.5."""

    detection_scores: np.ndarray
    true_scores: np.ndarray
    target_count: int

    @classmethod
    def from_comparison(cls, comparison: Comparison) -> "F1Curve":
        """`comparison` is from `merge_comparisons`. Crowds and the detections in them do not count."""
        detections, targets, overlaps = comparison
        primary = comparison._replace(overlaps=overlaps.select_pairs(detections.is_primary[overlaps[0]]))
        (outcomes,) = match_detections(primary, targets.crowd, IOU_THRESHOLDS[:1])
        detection_scores = detections.scores[detections.is_primary & (outcomes != Outcome.IGNORED)]
        true_scores = detections.scores[outcomes == Outcome.TRUE_POSITIVE]
        return cls(np.sort(detection_scores), np.sort(true_scores), int((~targets.crowd).sum()))

    def compute_metrics(self, score_threshold: float) -> dict[str, float]:
        """Return `precision`, `recall` and `f1` from 0 to 100, or 0 if undefined, and `score_threshold`."""
        detection_count, true_count = map(int, self._count_above(np.array(score_threshold)))
        return {
            "precision": 100 * true_count / max(detection_count, 1),
            "recall": 100 * true_count / max(self.target_count, 1),
            "f1": 200 * true_count / max(detection_count + self.target_count, 1),
            "score_threshold": float(score_threshold),
        }

    def select_threshold(self) -> float:
        """Return a threshold of best F1: of those, the median of the ones that count objects best."""
        detection_counts, true_counts = self._count_above(CANDIDATE_THRESHOLDS)
        if not true_counts.any():
            return DEFAULT_SCORE_THRESHOLD
        f1 = 2 * true_counts / (detection_counts + self.target_count)
        count_errors = abs(detection_counts / self.target_count - 1).clip(min=COUNT_TOLERANCE)
        count_errors[f1 < f1.max() - F1_TOLERANCE] = np.inf
        best = CANDIDATE_THRESHOLDS[count_errors == count_errors.min()]
        return float(best[len(best) // 2])

    def _count_above(self, thresholds: np.ndarray) -> list[np.ndarray]:
        """Return the numbers of detections and of true positives. Scores are compared in their own dtype."""
        return [
            len(scores) - scores.searchsorted(thresholds.astype(scores.dtype), "right")
            for scores in (self.detection_scores, self.true_scores)
        ]
