// Losses that sum an elementwise function of logits and targets. Elements with a negative target are ignored.
//
// A loss provides `load_targets(first, count, scratch)`, which returns a pointer to a block's targets or null
// to skip the block, and `compute_loss(logits, targets)`, which returns the LossAndGradient of one vector.
#pragma once

#include <vector>

#include "cpu/common/parallel.h"
#include "cpu/common/simd_math.h"

namespace cpseg::cpu {

// A fixed block size makes the sum independent of the thread count.
constexpr int kLossBlockSize = 4096;

// Probabilities and cross-entropies of both classes, from one exponential. e is the logit of the incorrect
// class.
struct SigmoidTerms {
  Ints is_positive;
  Floats error_prob, correct_prob;           // sigmoid(e) and sigmoid(-e)
  Floats cross_entropy, neg_log_error_prob;  // softplus(e) and softplus(-e)

  CPSEG_INLINE SigmoidTerms(Floats logit, Floats target) : is_positive(target >= 1) {
    const Floats error = is_positive ? -logit : logit;
    const Floats odds = exp_lanes(minimum(-error, error)), max_prob = 1 / (1 + odds),
                 min_prob = odds * max_prob;
    const Floats log1p_odds = log1p_lanes(odds);
    error_prob = error > 0 ? max_prob : min_prob;
    correct_prob = error > 0 ? min_prob : max_prob;
    cross_entropy = maximum(Floats{}, error) + log1p_odds;
    neg_log_error_prob = maximum(Floats{}, -error) + log1p_odds;
  }
};

// The loss `focal_weight * cross_entropy` and its gradient with respect to the logit. `focal_weight` must be
// proportional to `error_prob^gamma`.
struct LossAndGradient {
  Floats value, gradient;

  CPSEG_INLINE LossAndGradient(const SigmoidTerms& terms, Floats focal_weight, float gamma)
      : value(focal_weight * terms.cross_entropy) {
    const Floats grad_error =
        focal_weight * multiply_add(gamma * terms.correct_prob, terms.cross_entropy, terms.error_prob);
    gradient = terms.is_positive ? -grad_error : grad_error;
  }
};

struct LossSum {
  double loss = 0, element_count = 0;
};

// Calls `body(block, logits, targets, count)` for each block, with pointers to its first element.
template <class LoadTargets, class Body>
void for_each_block(const Tensor& logits, int64_t element_count, LoadTargets load_targets, Body body) {
  visit_floats(logits, [&](auto* logit_data) {
    parallel_for(ceil_div<int64_t>(element_count, kLossBlockSize), 8, [&](int64_t block) {
      [[maybe_unused]] const FlushSubnormals flush;
      alignas(kVectorBytes) float scratch[kLossBlockSize];
      const int64_t first = block * kLossBlockSize;
      const int count = int(minimum<int64_t>(kLossBlockSize, element_count - first));
      if (const auto* targets = load_targets(first, count, scratch))
        body(block, logit_data + first, targets, count);
    });
  });
}

template <class LoadTargets, class ComputeLoss>
LossSum compute_sigmoid_loss(const Tensor& logits, int64_t element_count, LoadTargets load_targets,
                             ComputeLoss compute_loss) {
  std::vector<LossSum> sums(ceil_div<int64_t>(element_count, kLossBlockSize));
  for_each_block(logits, element_count, load_targets,
                 [&](int64_t block, auto* logit_data, auto* target_data, int count) {
                   Floats total{}, valid_count{};
                   for_each_vector(count, [&](int i, auto lanes) {
                     const Floats target = load_floats(target_data + i, lanes);
                     const Ints is_valid = ~(target < 0) & (get_lane_indices() < int(lanes));
                     if (!any(is_valid)) return;
                     total +=
                         is_valid ? compute_loss(load_floats(logit_data + i, lanes), target).value : Floats{};
                     valid_count = is_valid ? valid_count + 1 : valid_count;
                   });
                   sums[block] = {sum_lanes(total), sum_lanes(valid_count)};
                 });
  LossSum total_sum;
  for (const LossSum& sum : sums) {
    total_sum.loss += sum.loss;
    total_sum.element_count += sum.element_count;
  }
  return total_sum;
}

template <class LoadTargets, class ComputeLoss>
void compute_sigmoid_loss_gradient(const Tensor& grad, const Tensor& logits, int64_t element_count,
                                   LoadTargets load_targets, ComputeLoss compute_loss,
                                   const Tensor& grad_logits) {
  for_each_block(
      logits, element_count, load_targets,
      [&](int64_t block, auto* logit_data, auto* target_data, int count) {
        auto* out = static_cast<decltype(logit_data)>(grad_logits.data) + block * kLossBlockSize;
        const float scale = *grad.as<float>();
        for_each_vector(count, [&](int i, auto lanes) {
          const Floats target = load_floats(target_data + i, lanes);
          const Ints is_valid = ~(target < 0);
          Floats gradient{};
          if (any(is_valid))
            gradient = is_valid ? scale * compute_loss(load_floats(logit_data + i, lanes), target).gradient
                                : gradient;
          store_floats(out + i, gradient, lanes);
        });
      });
}

}  // namespace cpseg::cpu
