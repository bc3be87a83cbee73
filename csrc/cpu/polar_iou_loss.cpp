#include "core/polar_iou_loss.h"

#include <numeric>

#include "cpu/common/simd_math.h"
#include "cpu/kernels.h"

namespace cpseg::cpu {
namespace {

// A fixed block size makes the sum independent of the thread count.
constexpr int64_t kRowsPerBlock = 256;

template <class Pred, class Target>
CPSEG_INLINE PolarSums<float> compute_row_sums(const Pred* pred, const Target* target, int64_t ray_count) {
  PolarSums<Floats> sums;
  int64_t k = 0;
  for (; k + kLanes <= ray_count; k += kLanes) sums.add(load_floats(pred + k), load_floats(target + k));
  if (k < ray_count)
    sums.add(load_floats(pred + k, int(ray_count - k)), load_floats(target + k, int(ray_count - k)));
  return {sum_lanes(sums.max_sum), sum_lanes(sums.min_sum)};
}

// Calls `body(block, first, last, pred, target)` for each block of rows, with typed pointers.
template <class Body>
void for_each_block(const Tensor& pred, const Tensor& target, Body body) {
  const int64_t row_count = pred.size[0];
  visit_floats(pred, [&](auto* pred_data) {
    visit_floats(target, [&](auto* target_data) {
      parallel_for(ceil_div(row_count, kRowsPerBlock), compute_grain(1 << 14, kRowsPerBlock * pred.size[1]),
                   [&](int64_t block) {
                     body(block, block * kRowsPerBlock, minimum(row_count, (block + 1) * kRowsPerBlock),
                          pred_data, target_data);
                   });
    });
  });
}

float get_weight(const Tensor& weight, int64_t row) { return weight ? weight.as<float>()[row] : 1; }

}  // namespace

void polar_iou_loss(const Tensor& pred, const Tensor& target, const Tensor& weight, const Tensor& avg_factor,
                    float divisor, bool reduce, const Tensor& loss) {
  const int64_t ray_count = pred.size[1];
  Buffer<double> partial_sums(ceil_div(pred.size[0], kRowsPerBlock));
  for_each_block(
      pred, target, [&](int64_t block, int64_t first, int64_t last, auto* pred_data, auto* target_data) {
        float values[kRowsPerBlock] = {};
        const int count = int(last - first);
        for (int64_t row = first; row < last; ++row) {
          const bool is_skipped = get_weight(weight, row) == 0;
          values[row - first] =
              is_skipped ? 1
                         : compute_polar_ratio(compute_row_sums(pred_data + row * ray_count,
                                                                target_data + row * ray_count, ray_count));
        }
        for (int i = 0; i < count; i += kLanes) store(values + i, log_lanes(load<Floats>(values + i)));
        double total = 0;
        for (int i = 0; i < count; ++i) total += values[i] *= get_weight(weight, first + i);
        if (!reduce) std::copy_n(values, count, loss.as<float>() + first);
        partial_sums[block] = total;
      });
  const float total = float(std::accumulate(partial_sums.begin(), partial_sums.end(), 0.0));
  if (reduce) *loss.as<float>() = divide_or_zero(total, avg_factor ? *avg_factor.as<float>() : divisor);
}

void polar_iou_loss_backward(const Tensor& grad, const Tensor& pred, const Tensor& target,
                             const Tensor& weight, const Tensor& avg_factor, float divisor,
                             const Tensor& grad_pred) {
  const int64_t ray_count = pred.size[1];
  if (avg_factor) divisor = *avg_factor.as<float>();
  for_each_block(pred, target, [&](int64_t, int64_t first, int64_t last, auto* preds, auto* targets) {
    using Pred = std::remove_pointer_t<decltype(preds)>;
    for (int64_t row = first; row < last; ++row) {
      const auto* pred_data = preds + row * ray_count;
      const auto* target_data = targets + row * ray_count;
      Pred* out = grad_pred.as<Pred>() + row * ray_count;
      const float row_weight = get_weight(weight, row);
      if (row_weight == 0 || divisor == 0) {
        std::fill_n(out, ray_count, Pred{});
        continue;
      }
      const PolarIouGradient gradient(compute_row_sums(pred_data, target_data, ray_count),
                                      row_weight * grad.as<float>()[row * grad.stride[0]] / divisor);
      int64_t k = 0;
      for (; k + kLanes <= ray_count; k += kLanes)
        store_floats(out + k, gradient.evaluate(load_floats(pred_data + k), load_floats(target_data + k)));
      if (const int remainder = int(ray_count - k)) {
        store_floats(
            out + k,
            gradient.evaluate(load_floats(pred_data + k, remainder), load_floats(target_data + k, remainder)),
            remainder);
      }
    }
  });
}

}  // namespace cpseg::cpu
