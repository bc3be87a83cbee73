#include "core/polar_iou_loss.h"
#include "cuda/common/collectives.cuh"
#include "cuda/common/launch.cuh"

namespace cpseg::cuda {
namespace {

// Eight lanes share a row and each issues five loads, so the default of 36 rays needs one iteration.
constexpr int kLanesPerRow = 8, kLoadsPerLane = 5;
constexpr int kThreadsPerBlock = 256, kRowsPerBlock = kThreadsPerBlock / kLanesPerRow;
// The grid size depends only on the row count, which makes the summation order deterministic.
constexpr int64_t kMaxBlocks = 1024;

struct Divisor {
  const float* device_value;
  float host_value;

  CPSEG_DEVICE float get_value() const { return device_value ? *device_value : host_value; }
};

template <class Pred, class Target>
struct LossInputs {
  const Pred* pred;
  const Target* target;
  const float* weights;
  int64_t row_count, ray_count;

  LossInputs(const Pred* preds, const Target* targets, const Tensor& pred_tensor, const Tensor& weight)
      : pred(preds),
        target(targets),
        weights(weight.as<float>()),
        row_count(pred_tensor.size[0]),
        ray_count(pred_tensor.size[1]) {}

  CPSEG_DEVICE float get_weight(int64_t row) const {
    return row >= row_count ? 0 : weights ? weights[row] : 1;
  }

  // Every lane of the row receives the sums. The sums of an out-of-range row are 0.
  CPSEG_DEVICE PolarSums<float> compute_sums(int64_t row) const {
    PolarSums<float> lane_sums;
    for (int64_t first = threadIdx.x % kLanesPerRow; row < row_count && first < ray_count;
         first += kLoadsPerLane * kLanesPerRow) {
      Pred pred_values[kLoadsPerLane] = {};
      Target target_values[kLoadsPerLane] = {};
#pragma unroll
      for (int i = 0; i < kLoadsPerLane; ++i) {
        const int64_t ray = first + i * kLanesPerRow;
        if (ray < ray_count) {
          pred_values[i] = pred[row * ray_count + ray];
          target_values[i] = target[row * ray_count + ray];
        }
      }
#pragma unroll
      for (int i = 0; i < kLoadsPerLane; ++i)
        lane_sums.add(to_float(pred_values[i]), to_float(target_values[i]));
    }
    return {warp_reduce<kLanesPerRow>(lane_sums.max_sum, SumOp()),
            warp_reduce<kLanesPerRow>(lane_sums.min_sum, SumOp())};
  }
};

// Writes each row's loss to `losses` or each block's sum to `partial_sums`, whichever is not null.
template <class Pred, class Target>
__global__ void __launch_bounds__(kThreadsPerBlock)
    polar_iou_loss_forward_kernel(LossInputs<Pred, Target> inputs, float* losses, double* partial_sums) {
  double total = 0;
  for (int64_t first = int64_t{blockIdx.x} * kRowsPerBlock; first < inputs.row_count;
       first += gridDim.x * kRowsPerBlock) {
    const int64_t row = first + threadIdx.x / kLanesPerRow;
    const float weight = inputs.get_weight(row), ratio = compute_polar_ratio(inputs.compute_sums(row));
    if (threadIdx.x % kLanesPerRow || row >= inputs.row_count) continue;
    const float loss = weight == 0 ? 0 : weight * logf(ratio);
    total += loss;
    if (losses) losses[row] = loss;
  }
  if (!partial_sums) return;
  total = block_reduce(total, SumOp());
  if (threadIdx.x == 0) partial_sums[blockIdx.x] = total;
}

__global__ void __launch_bounds__(kThreadsPerBlock)
    polar_iou_loss_reduce_kernel(const double* partial_sums, int block_count, Divisor divisor, float* loss) {
  double total = 0;
  for (int i = threadIdx.x; i < block_count; i += kThreadsPerBlock) total += partial_sums[i];
  total = block_reduce(total, SumOp());
  if (threadIdx.x == 0) *loss = divide_or_zero(float(total), divisor.get_value());
}

template <class Pred, class Target>
__global__ void __launch_bounds__(kThreadsPerBlock)
    polar_iou_loss_backward_kernel(LossInputs<Pred, Target> inputs, const float* grad, int64_t grad_stride,
                                   Divisor divisor, Pred* grad_pred) {
  const int64_t row = get_global_thread_index() / kLanesPerRow;
  const float weight = inputs.get_weight(row), divisor_value = divisor.get_value();
  const PolarSums<float> sums = inputs.compute_sums(row);
  if (row >= inputs.row_count) return;
  const bool has_gradient = weight != 0 && divisor_value != 0;
  const PolarIouGradient gradient(sums, weight * grad[row * grad_stride] / divisor_value);
  for (int64_t i = row * inputs.ray_count + threadIdx.x % kLanesPerRow; i < (row + 1) * inputs.ray_count;
       i += kLanesPerRow) {
    grad_pred[i] = from_float<Pred>(
        has_gradient ? gradient.evaluate(to_float(inputs.pred[i]), to_float(inputs.target[i])) : 0.0f);
  }
}

template <class Pred, class Target>
void launch_forward(const LaunchContext& context, LossInputs<Pred, Target> inputs, Divisor divisor,
                    bool reduce, float* loss) {
  const int64_t block_count = minimum(ceil_div<int64_t>(inputs.row_count, kRowsPerBlock), kMaxBlocks);
  if (!reduce)
    return launch_kernel(context, polar_iou_loss_forward_kernel<Pred, Target>, block_count, kThreadsPerBlock,
                         inputs, loss, nullptr);
  double* partial_sums = context.allocate_workspace<double>(block_count);
  launch_kernel(context, polar_iou_loss_forward_kernel<Pred, Target>, block_count, kThreadsPerBlock, inputs,
                nullptr, partial_sums);
  launch_kernel(context, polar_iou_loss_reduce_kernel, 1, kThreadsPerBlock, partial_sums, int(block_count),
                divisor, loss);
}

template <class Pred, class Target>
void launch_backward(const LaunchContext& context, LossInputs<Pred, Target> inputs, Divisor divisor,
                     const Tensor& grad, const Tensor& out) {
  launch_kernel(context, polar_iou_loss_backward_kernel<Pred, Target>,
                ceil_div<int64_t>(inputs.row_count, kRowsPerBlock), kThreadsPerBlock, inputs,
                grad.as<float>(), grad.stride[0], divisor, out.as<Pred>());
}

template <class Body>
void visit_inputs(const Tensor& pred, const Tensor& target, const Tensor& weight, Body body) {
  visit_floats(pred, [&](const auto* pred_values) {
    visit_floats(target, [&](const auto* target_values) {
      body(LossInputs(pred_values, target_values, pred, weight));
    });
  });
}

}  // namespace

void polar_iou_loss(const LaunchContext& context, const Tensor& pred, const Tensor& target,
                    const Tensor& weight, const Tensor& avg_factor, float divisor, bool reduce,
                    const Tensor& loss) {
  const Divisor loss_divisor{avg_factor.as<float>(), divisor};
  visit_inputs(pred, target, weight,
               [&](auto inputs) { launch_forward(context, inputs, loss_divisor, reduce, loss.as<float>()); });
}

void polar_iou_loss_backward(const LaunchContext& context, const Tensor& grad, const Tensor& pred,
                             const Tensor& target, const Tensor& weight, const Tensor& avg_factor,
                             float divisor, const Tensor& grad_pred) {
  const Divisor loss_divisor{avg_factor.as<float>(), divisor};
  visit_inputs(pred, target, weight,
               [&](auto inputs) { launch_backward(context, inputs, loss_divisor, grad, grad_pred); });
}

}  // namespace cpseg::cuda
