// The Polar IoU loss of one row, and its gradient.
#pragma once

#include "core/base.h"

namespace cpseg {

constexpr float kSumEpsilon = 1e-6f;

// Sums of the elementwise maxima and minima over a row's rays. A NaN in `pred` propagates to `max_sum`, and a
// NaN in `target` to `min_sum`.
template <class Real>
struct PolarSums {
  Real max_sum{}, min_sum{};

  CPSEG_INLINE void add(Real pred, Real target) {
    max_sum += maximum(target, pred);
    min_sum += minimum(pred, target);
  }
};

CPSEG_INLINE float compute_polar_ratio(PolarSums<float> sums) {
  return maximum(kSumEpsilon, sums.max_sum) / maximum(kSumEpsilon, sums.min_sum);
}

// Gradient of `scale * log(compute_polar_ratio(sums))` with respect to a ray that is longer or shorter than
// its target. A tie gets the mean of both.
struct PolarIouGradient {
  float grad_longer, grad_shorter;

  CPSEG_INLINE PolarIouGradient(PolarSums<float> sums, float scale)
      : grad_longer(sums.max_sum < kSumEpsilon ? 0 : scale / sums.max_sum),
        grad_shorter(sums.min_sum < kSumEpsilon ? 0 : -scale / sums.min_sum) {}

  template <class Real>
  CPSEG_INLINE Real evaluate(Real pred, Real target) const {
    const Real tie = splat<Real>(0.5f * (grad_longer + grad_shorter));
    return pred > target ? splat<Real>(grad_longer) : pred < target ? splat<Real>(grad_shorter) : tie;
  }
};

// An average over zero elements is 0, not NaN.
CPSEG_INLINE float divide_or_zero(float total, float divisor) { return divisor == 0 ? 0 : total / divisor; }

}  // namespace cpseg
