#include "cpu/common/dice.h"
#include "cpu/geometry/soft_outline.h"
#include "cpu/kernels.h"

namespace cpseg::cpu {
namespace {

struct Scratch {
  SoftOutline outline;
  Buffer<float> target;  // [h,w]
};

void load_target(const Tensor& targets, int64_t n, int64_t cell_count, float* __restrict target) {
  if (targets.dtype == DType::kOther) {
    const uint8_t* source = targets.as<uint8_t>() + n * cell_count;
    for (int64_t i = 0; i < cell_count; ++i) target[i] = source[i] != 0;
  } else {
    visit_floats(targets, [&](auto* source) {
      for (int64_t i = 0; i < cell_count; ++i) target[i] = to_float(source[n * cell_count + i]);
    });
  }
}

template <bool kSavesTiles>
DiceLoss accumulate_sums(SoftOutline& outline, const float* targets) {
  DiceLoss dice;
  Floats product_sum{}, square_sum{};
  int vector_count = 0;
  const auto flush = [&] {
    dice.add(sum_lanes(product_sum), sum_lanes(square_sum));
    product_sum = square_sum = Floats{};
    vector_count = 0;
  };
  outline.forward<kSavesTiles>([&](int64_t cell, auto lanes, Floats values) {
    const Floats pred = get_lane_indices() < int(lanes) ? values : Floats{};
    const Floats target = load_floats(targets + cell, lanes);
    product_sum += pred * target;
    square_sum += pred * pred + target * target;
    if (++vector_count == 256) flush();  // bounds the float32 accumulation error
  });
  flush();
  return dice;
}

}  // namespace

void contour_dice_loss(const Tensor& contours, const Tensor& boxes, const Tensor& targets,
                       const Tensor& weights, float softness, const Tensor& loss, const Tensor& gradients) {
  const Size size{int(targets.size[1]), int(targets.size[2])};
  const int64_t grain = compute_contour_grain(contours, size);
  parallel_for<Scratch>(targets.size[0], grain, [&](int64_t n, Scratch& scratch) {
    const float weight = weights ? weights.as<float>()[n] : 1;
    SoftOutline& outline = scratch.outline;
    DiceLoss dice;
    if (weight != 0 && outline.load_contour(contours, boxes, n, size, softness)) {
      float* target = scratch.target.resize(size.area());
      load_target(targets, n, size.area(), target);
      dice = gradients ? accumulate_sums<true>(outline, target) : accumulate_sums<false>(outline, target);
      if (gradients) {
        const DiceGradient gradient(dice.numerator, dice.denominator, weight);
        outline.backward(
            [&](int64_t cell, auto lanes, Floats pred) {
              return gradient.pred_coefficient * pred +
                     gradient.target_coefficient * load_floats(target + cell, lanes);
            },
            gradients.as<float>() + 2 * n * contours.size[1]);
      }
    }
    loss.as<float>()[n] = dice.compute_loss(weight);
  });
}

}  // namespace cpseg::cpu
