// CPU only: COCOeval's greedy matching and precision curves, from the pairs of detections and targets that
// overlap. All arrays are contiguous.
#pragma once

#include "core/tensor.h"

namespace cpseg::cpu {

enum Outcome : std::int8_t { kUnmatched, kTruePositive, kIgnored };

// Writes the Outcome of each detection to int8 `outcomes` [N]. The P pairs are int64 `detection_index` and
// `target_index`, and float64 `ious`, sorted by detection and then by preference. Each detection in turn
// takes its first free target with an IoU of at least `threshold`. Targets with `is_ignored` [M] are the last
// choice, and those with `crowd` [M] are always free.
void match_detections(const Tensor& detection_index, const Tensor& target_index, const Tensor& ious,
                      const Tensor& crowd, const Tensor& is_ignored, double threshold,
                      const Tensor& outcomes);

// Writes float64 `precisions` [T,C,R]: the highest precision at or above each of `recall_thresholds` [R],
// or -1 for a class without targets. `outcomes` is [T,N]. Class c has `target_counts[c]` targets, and the
// detections from `class_starts[c]` in descending score order. Only detections with `is_selected` [N] count,
// and an unmatched one only with `is_in_range` [N].
void compute_precision_curves(const Tensor& outcomes, const Tensor& is_selected, const Tensor& is_in_range,
                              const Tensor& class_starts, const Tensor& target_counts,
                              const Tensor& recall_thresholds, const Tensor& precisions);

}  // namespace cpseg::cpu
