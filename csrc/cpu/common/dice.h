// The dice loss `weight * (1 - 2 sum(p t) / (sum(p^2 + t^2) + 1e-5))` and its gradient, from the two sums.
#pragma once

#include "core/tensor.h"

namespace cpseg::cpu {

struct DiceLoss {
  double numerator = 0, denominator = 1e-5f;

  void add(double product_sum, double square_sum) {
    numerator += 2 * product_sum;
    denominator += square_sum;
  }

  float compute_loss(float weight) const { return float(weight * (1 - numerator / denominator)); }

  void store(int64_t n, float weight, const Tensor& loss, const Tensor& sums) const {
    sums.as<float>()[2 * n] = float(numerator);
    sums.as<float>()[2 * n + 1] = float(denominator);
    loss.as<float>()[n] = compute_loss(weight);
  }
};

// The gradient with respect to one prediction p is `pred_coefficient * p + target_coefficient * t`.
struct DiceGradient {
  float target_coefficient, pred_coefficient;

  // `scale` is the weight times the gradient of the loss.
  DiceGradient(float numerator, float denominator, float scale)
      : target_coefficient(-2 * scale / denominator),
        pred_coefficient(-target_coefficient * (numerator / denominator)) {}

  DiceGradient(int64_t n, float weight, const Tensor& sums, const Tensor& grad)
      : DiceGradient(sums.as<float>()[2 * n], sums.as<float>()[2 * n + 1], weight * grad.as<float>()[n]) {}
};

}  // namespace cpseg::cpu
