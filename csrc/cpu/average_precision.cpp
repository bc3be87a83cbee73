#include "cpu/average_precision.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "cpu/common/parallel.h"

namespace cpseg::cpu {

void match_detections(const Tensor& detection_index, const Tensor& target_index, const Tensor& ious,
                      const Tensor& crowd, const Tensor& is_ignored, double threshold,
                      const Tensor& outcomes) {
  const int64_t *detections = detection_index.as<int64_t>(), pair_count = detection_index.size[0];
  const bool* ignored = is_ignored.as<bool>();
  std::fill_n(outcomes.as<Outcome>(), outcomes.size[0], kUnmatched);
  std::vector<char> is_taken(crowd.size[0]);
  for (int64_t pair = 0; pair < pair_count;) {
    const int64_t detection = detections[pair];
    int64_t best = -1;
    for (; pair < pair_count && detections[pair] == detection; ++pair) {
      const int64_t target = target_index.as<int64_t>()[pair];
      if (ious.as<double>()[pair] < threshold || is_taken[target]) continue;
      if (best < 0 || (ignored[best] && !ignored[target])) best = target;
    }
    if (best < 0) continue;
    is_taken[best] = !crowd.as<bool>()[best];
    outcomes.as<Outcome>()[detection] = ignored[best] ? kIgnored : kTruePositive;
  }
}

void compute_precision_curves(const Tensor& outcomes, const Tensor& is_selected, const Tensor& is_in_range,
                              const Tensor& class_starts, const Tensor& target_counts,
                              const Tensor& recall_thresholds, const Tensor& precisions) {
  const int64_t class_count = precisions.size[1], recall_count = precisions.size[2];
  const int64_t grain = compute_grain(1 << 13, recall_count + outcomes.size[1] / class_count);
  const auto compute_curve = [&](int64_t index, std::vector<double>& values) {
    const int64_t label = index % class_count, target_count = target_counts.as<int64_t>()[label];
    double* curve = precisions.as<double>() + index * recall_count;
    if (!target_count) return void(std::fill_n(curve, recall_count, -1.0));

    const Outcome* row = outcomes.as<Outcome>() + index / class_count * outcomes.size[1];
    const int64_t* range = class_starts.as<int64_t>() + label;
    values.clear();  // the precision at each true positive
    for (int64_t i = range[0], false_count = 0; i < range[1]; ++i) {
      if (!is_selected.as<bool>()[i]) continue;
      false_count += (row[i] == kUnmatched) & is_in_range.as<bool>()[i];
      if (row[i] != kTruePositive) continue;
      const double true_count = values.size() + 1;
      values.push_back(true_count / (true_count + false_count + std::numeric_limits<double>::epsilon()));
    }
    double precision = 0;
    for (int64_t r = recall_count - 1, true_count = values.size(); r >= 0; --r) {
      for (; true_count && double(true_count) / target_count >= recall_thresholds.as<double>()[r];
           --true_count)
        precision = maximum(precision, values[true_count - 1]);
      curve[r] = precision;
    }
  };
  parallel_for<std::vector<double>>(precisions.size[0] * class_count, grain, compute_curve);
}

}  // namespace cpseg::cpu
