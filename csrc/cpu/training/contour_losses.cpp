// The quality, distance and offset losses of the contour model, one positive location at a time.
#include <algorithm>
#include <vector>

#include "core/polar_iou_loss.h"
#include "cpu/common/simd.h"
#include "cpu/training/model_losses.h"

namespace cpseg::cpu {
namespace {

constexpr float kMinCenterness = 0.1f, kMaxMissDistance = 1e-5f;  // MIN_CENTERNESS and MAX_MISS_DISTANCE

CPSEG_INLINE float max_lanes(Floats values) { return -min_lanes(-values); }

// The rays of one row. `offsets` follow `distances`, and exist only with `target_offsets`.
struct Rays {
  int count;
  const float *distances, *target_distances, *target_offsets;

  Rays(const ContourRows& rows, int64_t row)
      : count(rows.target_distances.size[1]),
        distances(rows.predictions.as<float>() + row * rows.predictions.size[1]),
        target_distances(rows.target_distances.as<float>() + row * count),
        target_offsets(rows.target_offsets ? rows.target_offsets.as<float>() + row * count : nullptr) {}

  PolarSums<float> compute_sums() const {
    PolarSums<Floats> sums;
    for_each_vector(count, [&](int k, auto lanes) {
      sums.add(load_floats(distances + k, lanes), load_floats(target_distances + k, lanes));
    });
    return {sum_lanes(sums.max_sum), sum_lanes(sums.min_sum)};
  }

  // Rays without an intersection are excluded.
  float compute_centerness() const {
    Floats longest{}, shortest = splat<Floats>(HUGE_VALF);
    for_each_vector(count, [&](int k, auto lanes) {
      const Floats target = load_floats(target_distances + k, lanes);
      longest = maximum(longest, target);
      shortest = target > kMaxMissDistance ? minimum(shortest, target) : shortest;
    });
    return clamp(std::sqrt(min_lanes(shortest) / max_lanes(longest)), kMinCenterness, 1.f);
  }

  // Zero for rays without an intersection.
  template <class Lanes>
  CPSEG_INLINE Floats load_offset_errors(int k, Lanes lanes) const {
    return select_or_zero(load_floats(target_distances + k, lanes) > kMaxMissDistance,
                          load_floats(distances + count + k, lanes) - load_floats(target_offsets + k, lanes));
  }

  float compute_smooth_l1_sum() const {
    Floats sum{};
    for_each_vector(count, [&](int k, auto lanes) {
      const Floats error = abs_lanes(load_offset_errors(k, lanes));
      sum += error < 1 ? 0.5f * error * error : error - 0.5f;
    });
    return sum_lanes(sum);
  }
};

// The directions of the rays, or of the sectors' centers.
class ContourDecoder {
 public:
  ContourDecoder(int ray_count, bool has_offsets) : sines_(ray_count), cosines_(ray_count) {
    for (int k = 0; k < ray_count; ++k) {
      const double angle = 2 * M_PI * (k + 0.5 * has_offsets) / ray_count;
      sines_[k] = std::sin(angle);
      cosines_[k] = std::cos(angle);
    }
  }

  // Writes the contour's bounding box, expanded by `margin` and divided by `stride`.
  void compute_box(const Rays& rays, const float* origin, float margin, float stride, float* box) const {
    const Floats limit = splat<Floats>(180.f / rays.count), infinity = splat<Floats>(HUGE_VALF);
    Floats low[2] = {infinity, infinity}, high[2] = {-infinity, -infinity};
    for_each_vector(rays.count, [&](int k, auto lanes) {
      const Floats offset =
          rays.target_offsets ? load_floats(rays.distances + rays.count + k, lanes) : Floats{};
      const Floats angle = clamp(offset, -limit, limit) * float(M_PI / 180), square = angle * angle;
      // Taylor series, for angles of at most 45 degrees.
      const Floats sine = angle * (1 + square * (-1.f / 6 + square * (1.f / 120 - square * (1.f / 5040))));
      const Floats cosine =
          1 + square * (-0.5f + square * (1.f / 24 + square * (-1.f / 720 + square * (1.f / 40320))));
      const Floats x = load_floats(&sines_[k], lanes), y = load_floats(&cosines_[k], lanes);
      const Floats directions[2] = {x * cosine + y * sine, y * cosine - x * sine};
      const Ints in_bounds = get_lane_indices() < int(lanes);
      for (int axis = 0; axis < 2; ++axis) {
        const Floats coordinate = origin[axis] + load_floats(rays.distances + k, lanes) * directions[axis];
        low[axis] = in_bounds ? minimum(low[axis], coordinate) : low[axis];
        high[axis] = in_bounds ? maximum(high[axis], coordinate) : high[axis];
      }
    });
    for (int axis = 0; axis < 2; ++axis) {
      const float begin = min_lanes(low[axis]), end = max_lanes(high[axis]),
                  expansion = (end - begin) * margin;
      box[axis] = (begin - expansion) / stride;
      box[axis + 2] = (end + expansion) / stride;
    }
  }

 private:
  std::vector<float> sines_, cosines_;
};

float load_quality_logit(const ContourRows& rows, int64_t row) {
  return load_as_double(rows.quality_logits, rows.location_index.as<int64_t>()[row]);
}

}  // namespace

void contour_row_losses(const ContourRows& rows, const Tensor& centerness, const Tensor& quality_targets,
                        const Tensor& boxes, const Tensor& sums) {
  const ContourDecoder decoder(rows.target_distances.size[1], bool(rows.target_offsets));
  double quality_sum = 0, distance_sum = 0, offset_sum = 0, valid_count = 0, weight_sum = 0;
  for (int64_t row = 0; row < rows.valid.size[0]; ++row) {
    float &weight = centerness.as<float>()[row], &target = quality_targets.as<float>()[row];
    float* box = boxes ? boxes.as<float>() + 4 * row : nullptr;
    if (!rows.valid.as<bool>()[row]) {
      weight = target = 0;
      if (box) std::fill_n(box, 4, 0.f);
      continue;
    }
    const Rays rays(rows, row);
    const float ratio = compute_polar_ratio(rays.compute_sums()), logit = load_quality_logit(rows, row);
    weight = rays.compute_centerness();
    target = rows.iou_quality ? 1 / (ratio * ratio) : weight;
    quality_sum += maximum(0.f, logit) - logit * target + std::log1p(std::exp(-std::abs(logit)));
    distance_sum += weight * std::log(ratio);
    if (rays.target_offsets)
      offset_sum += weight * rays.compute_smooth_l1_sum() * rows.offset_weight / rays.count;
    valid_count += 1;
    weight_sum += weight;
    if (box)
      decoder.compute_box(rays, rows.origins.as<float>() + 2 * row, rows.semantic_margin, rows.map_stride,
                          box);
  }
  const double totals[] = {quality_sum, distance_sum, offset_sum, valid_count, weight_sum};
  std::copy_n(totals, 5, sums.as<float>());
}

void contour_row_losses_backward(const Tensor& grad_sums, const ContourRows& rows, const Tensor& centerness,
                                 const Tensor& quality_targets, const Tensor& grad_quality_logits,
                                 const Tensor& grad_predictions) {
  const float* scales = grad_sums.as<float>();
  std::fill_n(grad_predictions.as<float>(), grad_predictions.size[0] * grad_predictions.size[1], 0.f);
  visit_floats(grad_quality_logits, [&](auto* grad_logits) {
    using Logit = std::decay_t<decltype(*grad_logits)>;
    std::fill_n(grad_logits, grad_quality_logits.size[0] * grad_quality_logits.size[1], Logit{});
    for (int64_t row = 0; row < rows.valid.size[0]; ++row) {
      if (!rows.valid.as<bool>()[row]) continue;
      const float error =
          1 / (1 + std::exp(-load_quality_logit(rows, row))) - quality_targets.as<float>()[row];
      grad_logits[rows.location_index.as<int64_t>()[row]] = from_float<Logit>(scales[0] * error);

      const Rays rays(rows, row);
      const float weight = centerness.as<float>()[row];
      const PolarIouGradient gradient(rays.compute_sums(), scales[1] * weight);
      float* destination = grad_predictions.as<float>() + row * grad_predictions.size[1];
      for_each_vector(rays.count, [&](int k, auto lanes) {
        const Floats distances = load_floats(rays.distances + k, lanes);
        store_floats(destination + k,
                     gradient.evaluate(distances, load_floats(rays.target_distances + k, lanes)), lanes);
        if (!rays.target_offsets) return;
        const Floats clamped =
            clamp(rays.load_offset_errors(k, lanes), splat<Floats>(-1.f), splat<Floats>(1.f));
        store_floats(destination + rays.count + k,
                     clamped * (scales[2] * weight * rows.offset_weight / rays.count), lanes);
      });
    }
  });
}

}  // namespace cpseg::cpu
