// One block encodes one outline from one origin. Its threads form `group_count` groups with one thread per
// ray, and the edges are distributed over the groups to shorten the loop for long outlines.
//
// The side tests and intersections are float64, as on the CPU. In float32, a ray that touches a vertex could
// hit a different edge, which changes the distance by more than a rounding error.
#pragma once

#include "core/polar.h"
#include "cuda/geometry/outline.cuh"

namespace cpseg::cuda {

constexpr int kTargetEncoderThreads = 160;  // four groups of 36 rays
constexpr int kMaxEncoderThreads = (kMaxRays + kWarpSize - 1) / kWarpSize * kWarpSize;

// The sines are computed on the host, so the ray directions are bit-identical to the CPU backend's.
struct RayDirections {
  int ray_count, group_count;
  double sines[kMaxRays + 1] = {};  // over one quadrant

  explicit RayDirections(int64_t count)
      : ray_count(int(count)), group_count(maximum(kTargetEncoderThreads / ray_count, 1)) {
    for (int n = 0; n <= ray_count; ++n) sines[n] = compute_quarter_sine(n, ray_count);
  }

  int get_thread_count() const { return ceil_div(ray_count * group_count, kWarpSize) * kWarpSize; }

  CPSEG_DEVICE double get_sine(int n) const {
    const int phase = fold_phase(n, ray_count);
    return phase < 0 ? -sines[-phase] : sines[phase];
  }
  CPSEG_DEVICE Direction<double> get_direction(int half_step) const {
    return {get_sine(2 * half_step), get_sine(2 * half_step + ray_count)};
  }
};

// Block collective. Thread t returns the target of ray or sector t % ray_count.
CPSEG_DEVICE PolarPoint encode_outline(const Outline& outline, Point origin, const RayDirections& directions,
                                       bool use_sectors) {
  struct RayHit {
    double max_distance, max_squared_norm, x, y;
  };
  __shared__ Segment edges[kMaxEncoderThreads];  // relative to the origin
  __shared__ RayHit hits[kMaxEncoderThreads];

  const int k = threadIdx.x % directions.ray_count, group = threadIdx.x / directions.ray_count;
  const Direction<double> next_ray = directions.get_direction(2 * k + 2);
  RayProbe<double> probe{directions.get_direction(2 * k)};
  SectorProbe<double> sector;
  int64_t cursor = outline.first_part;
  for (int64_t base = outline.begin; base < outline.end; base += blockDim.x) {
    const int count = int(minimum<int64_t>(outline.end - base, blockDim.x));
    bool all_finite = origin.is_finite();
    if (int(threadIdx.x) < count) {
      const Segment edge = outline.get_edge(base + threadIdx.x, cursor);
      all_finite &= edge.to.is_finite();
      edges[threadIdx.x] = {edge.from.clamped() - origin.clamped(), edge.to.clamped() - origin.clamped()};
    }
    if (__syncthreads_or(!all_finite)) return {clamp_ray_distance(0), 0};
    for (int i = group < directions.group_count ? group : count; i < count; i += directions.group_count) {
      const Point from = edges[i].from, to = edges[i].to;
      const double across = probe.ray.across(to.x, to.y);
      probe.move_to(from.x, from.y);
      // Most edges do not cross the ray, and skip the division in line_to().
      if (probe.across * across <= 0) probe.line_to(to.x, to.y);
      if (use_sectors) sector.add(to.x, to.y, to.x * to.x + to.y * to.y, across, next_ray.across(to.x, to.y));
    }
    __syncthreads();
  }

  hits[threadIdx.x] = {probe.max_distance, sector.max_squared_norm, sector.x, sector.y};
  __syncthreads();
  RayHit best{0, 0, 0, 0};
  double next_max_distance = 0;
  for (int group_start = 0; group_start < directions.group_count * directions.ray_count;
       group_start += directions.ray_count) {
    const RayHit hit = hits[group_start + k];
    if (hit.max_squared_norm > best.max_squared_norm) {
      best.max_squared_norm = hit.max_squared_norm;
      best.x = hit.x;
      best.y = hit.y;
    }
    best.max_distance = maximum(hit.max_distance, best.max_distance);
    next_max_distance = maximum(hits[group_start + (k + 1 < directions.ray_count ? k + 1 : 0)].max_distance,
                                next_max_distance);
  }
  if (!use_sectors) return {clamp_ray_distance(best.max_distance), 0};
  return compute_sector_point(best.max_distance, next_max_distance, best.x, best.y,
                              directions.get_direction(2 * k + 1), 180.0f / directions.ray_count);
}

// Writes row `blockIdx.x` of the [M,ray_count] outputs. `offsets` may be null.
CPSEG_DEVICE void store_row(PolarPoint point, int ray_count, float* distances, float* offsets) {
  if (int(threadIdx.x) >= ray_count) return;
  const int64_t output_index = int64_t{blockIdx.x} * ray_count + threadIdx.x;
  distances[output_index] = point.distance;
  if (offsets) offsets[output_index] = point.offset;
}

}  // namespace cpseg::cuda
