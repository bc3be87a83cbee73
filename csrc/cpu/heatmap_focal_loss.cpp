#include "cpu/common/sigmoid_loss.h"
#include "cpu/kernels.h"

namespace cpseg::cpu {
namespace {

template <class T>
auto make_target_loader(const T* targets) {
  return [targets](int64_t first, int, float*) { return targets + first; };
}

constexpr auto compute_loss = [](Floats logit, Floats target) {
  const SigmoidTerms terms(logit, target);
  const Floats penalty = (1 - target) * (1 - target), error_prob = terms.error_prob;
  return LossAndGradient(terms,
                         (terms.is_positive ? error_prob : penalty * penalty * error_prob) * error_prob, 2);
};

}  // namespace

void heatmap_focal_loss(const Tensor& logits, const Tensor& targets, const Tensor& loss) {
  visit_floats(targets, [&](auto* target_data) {
    *loss.as<float>() = float(
        compute_sigmoid_loss(logits, logits.size[0], make_target_loader(target_data), compute_loss).loss);
  });
}

void heatmap_focal_loss_backward(const Tensor& grad, const Tensor& logits, const Tensor& targets,
                                 const Tensor& grad_logits) {
  visit_floats(targets, [&](auto* target_data) {
    compute_sigmoid_loss_gradient(grad, logits, logits.size[0], make_target_loader(target_data), compute_loss,
                                  grad_logits);
  });
}

}  // namespace cpseg::cpu
