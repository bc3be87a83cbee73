#include <algorithm>

#include "cpu/common/sigmoid_loss.h"
#include "cpu/kernels.h"

namespace cpseg::cpu {
namespace {

// The loader expands one block's labels to one-hot targets, so that vectors can span rows for any
// `class_count`.
auto make_target_loader(const Tensor& labels, int64_t class_count) {
  return [labels = labels.as<int64_t>(), class_count](int64_t first, int count, float* targets) {
    std::fill_n(targets, count, 0.0f);
    const int64_t* label = labels + first / class_count;
    for (int64_t row = -(first % class_count); row < count; row += class_count, ++label) {
      if (*label == -1) continue;
      if (*label < 0) {
        std::fill(targets + maximum<int64_t>(row, 0), targets + minimum<int64_t>(row + class_count, count),
                  -1.0f);
      } else if (const int64_t cell = row + *label; cell >= 0 && cell < count) {
        targets[cell] = 1;
      }
    }
    return targets;
  };
}

auto make_loss_function(float alpha, float gamma) {
  const Floats positive_weight = splat<Floats>(alpha < 0 ? 1 : alpha),
               negative_weight = splat<Floats>(alpha < 0 ? 1 : 1 - alpha);
  return [=](Floats logit, Floats target) {
    const SigmoidTerms terms(logit, target);
    const Floats modulating_factor =
        gamma == 2 ? terms.error_prob * terms.error_prob
                   : exp_lanes(-gamma * minimum(terms.neg_log_error_prob, splat<Floats>(1e30f)));
    return LossAndGradient(terms, (terms.is_positive ? positive_weight : negative_weight) * modulating_factor,
                           gamma);
  };
}

}  // namespace

void focal_loss(const Tensor& logits, const Tensor& labels, float alpha, float gamma, const Tensor& loss) {
  const int64_t class_count = logits.size[1], element_count = logits.size[0] * class_count;
  *loss.as<float>() =
      float(compute_sigmoid_loss(logits, element_count, make_target_loader(labels, class_count),
                                 make_loss_function(alpha, gamma))
                .loss);
}

void focal_loss_backward(const Tensor& grad, const Tensor& logits, const Tensor& labels, float alpha,
                         float gamma, const Tensor& grad_logits) {
  const int64_t class_count = logits.size[1], element_count = logits.size[0] * class_count;
  compute_sigmoid_loss_gradient(grad, logits, element_count, make_target_loader(labels, class_count),
                                make_loss_function(alpha, gamma), grad_logits);
}

}  // namespace cpseg::cpu
