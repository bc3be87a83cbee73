#pragma once

#include "core/polar.h"
#include "cpu/common/buffer.h"
#include "cpu/common/simd.h"

namespace cpseg::cpu {

// Directions of the rays and of the sector bisectors, continued periodically to pad the last vector.
struct RayDirections {
  static constexpr int kPaddedRayCount = kMaxRays + 2 * kLanes;

  int ray_count;
  double ray_x[kPaddedRayCount], ray_y[kPaddedRayCount], bisector_x[kPaddedRayCount],
      bisector_y[kPaddedRayCount];

  explicit RayDirections(int ray_count) : ray_count(ray_count) {
    for (int k = 0; k < ray_count + 2 * kLanes; ++k) {
      const Direction<double> ray = compute_direction(2 * k, ray_count),
                              bisector = compute_direction(2 * k + 1, ray_count);
      ray_x[k] = ray.x;
      ray_y[k] = ray.y;
      bisector_x[k] = bisector.x;
      bisector_y[k] = bisector.y;
    }
  }

  Direction<Doubles> load_rays(int k) const { return {load<Doubles>(ray_x + k), load<Doubles>(ray_y + k)}; }
};

// Encodes one outline from one origin, with one ray per lane.
class PolarEncoder {
 public:
  // Writes `ray_count` distances, and as many offsets unless `offsets` is null.
  void encode(const Polygons& polygons, int64_t instance, Point origin, const RayDirections& directions,
              float* distances, float* offsets) {
    const int64_t* part_starts = polygons.part_starts + polygons.instance_starts[instance];
    int64_t part_count = polygons.instance_starts[instance + 1] - polygons.instance_starts[instance];
    if (!load_vertices(polygons.points + part_starts[0], part_starts[part_count] - part_starts[0], origin))
      part_count = 0;
    const int ray_count = directions.ray_count;

    if (!offsets) {
      for (int k = 0; k < ray_count; k += kDoubleLanes)
        trace_rays<false>(part_starts, part_count, directions, k);
      for (int k = 0; k < ray_count; ++k) distances[k] = clamp_ray_distance(max_distances_[k]);
      return;
    }
    for (int k = 0; k < ray_count; k += kDoubleLanes)
      trace_rays<true>(part_starts, part_count, directions, k);
    max_distances_[ray_count] = max_distances_[0];
    for (int first = 0; first < ray_count; first += kLanes) {
      float distance[kLanes], offset[kLanes];
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        const int k = first + lane;
        const PolarPoint point =
            compute_sector_point(max_distances_[k], max_distances_[k + 1], farthest_x_[k], farthest_y_[k],
                                 {directions.bisector_x[k], directions.bisector_y[k]}, 180.0f / ray_count);
        distance[lane] = point.distance;
        offset[lane] = point.offset;
      }
      store_floats(distances + first, load<Floats>(distance), minimum(kLanes, ray_count - first));
      store_floats(offsets + first, load<Floats>(offset), minimum(kLanes, ray_count - first));
    }
  }

 private:
  // Stores the vertices relative to `origin`. Returns false if a coordinate is not finite.
  bool load_vertices(const Point* points, int64_t count, Point origin) {
    double *x = x_.resize(count), *y = y_.resize(count), *squared_norms = squared_norms_.resize(count);
    const Point clamped_origin = origin.clamped();
    int64_t has_nonfinite = !origin.is_finite();
#pragma omp simd reduction(| : has_nonfinite)
    for (int64_t i = 0; i < count; ++i) {
      const Point p = points[i].clamped() - clamped_origin;
      x[i] = p.x;
      y[i] = p.y;
      squared_norms[i] = p.x * p.x + p.y * p.y;
      has_nonfinite |= !points[i].is_finite();
    }
    return !has_nonfinite;
  }

  template <bool kUseSectors>
  CPSEG_INLINE void trace_rays(const int64_t* part_starts, int64_t part_count,
                               const RayDirections& directions, int k) {
    RayProbe<Doubles> ray{directions.load_rays(k)};
    SectorProbe<Doubles> sector;
    const Direction<Doubles> next_ray = directions.load_rays(k + 1);
    for (int64_t part = 0; part < part_count; ++part) {
      const int64_t begin = part_starts[part] - part_starts[0], end = part_starts[part + 1] - part_starts[0];
      if (begin < end) ray.move_to(splat<Doubles>(x_[end - 1]), splat<Doubles>(y_[end - 1]));
      for (int64_t i = begin; i < end; ++i) {
        const Doubles x = splat<Doubles>(x_[i]), y = splat<Doubles>(y_[i]);
        ray.line_to(x, y);
        if (kUseSectors)
          sector.add(x, y, splat<Doubles>(squared_norms_[i]), ray.across, next_ray.across(x, y));
      }
    }
    store(max_distances_ + k, ray.max_distance);
    if (kUseSectors) {
      store(farthest_x_ + k, sector.x);
      store(farthest_y_ + k, sector.y);
    }
  }

  Buffer<double> x_, y_, squared_norms_;  // vertices relative to the origin
  double max_distances_[RayDirections::kPaddedRayCount] = {},
         farthest_x_[RayDirections::kPaddedRayCount] = {}, farthest_y_[RayDirections::kPaddedRayCount] = {};
};

}  // namespace cpseg::cpu
