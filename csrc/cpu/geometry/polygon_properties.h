// The box, area and centroid of one instance.
#pragma once

#include "core/polygons.h"
#include "cpu/common/simd.h"

namespace cpseg::cpu {

// Returns an empty box if the instance has no points or a non-finite one. Every op skips such instances.
CPSEG_INLINE Box compute_bounding_box(const Polygons& polygons, int64_t instance) {
  TwoDoubles min_corner = splat<TwoDoubles>(HUGE_VAL), max_corner = -min_corner;
  auto is_nan = min_corner != min_corner;  // infinities are detected from the corners
  for (int64_t i = polygons.get_first_point(instance), end = polygons.get_first_point(instance + 1); i < end;
       ++i) {
    const auto point = load<TwoDoubles>(polygons.points + i);
    min_corner = minimum(min_corner, point);
    max_corner = maximum(max_corner, point);
    is_nan |= point != point;
  }
  const Point low{min_corner[0], min_corner[1]}, high{max_corner[0], max_corner[1]};
  if (is_nan[0] || is_nan[1] || !low.is_finite() || !high.is_finite()) return {};
  return {low.clamped().x, low.clamped().y, high.clamped().x, high.clamped().y};
}

// `box` is the instance's bounding box and must not be empty. Adds the vertices to `vertex_sum`. The sum and
// the moments are relative to the instance's first vertex.
CPSEG_INLINE Moments compute_moments(const Polygons& polygons, int64_t instance, const Box& box,
                                     Point& vertex_sum) {
  const bool needs_clamping = maximum(maximum(-box.x0, -box.y0), maximum(box.x1, box.y1)) >= kMaxCoordinate;
  const auto get_point = [&](int64_t i) {
    return needs_clamping ? polygons.points[i].clamped() : polygons.points[i];
  };
  const Point anchor = get_point(polygons.get_first_point(instance));
  Moments total;
  for (int64_t part = polygons.instance_starts[instance]; part < polygons.instance_starts[instance + 1];
       ++part) {
    const int64_t begin = polygons.part_starts[part], end = polygons.part_starts[part + 1];
    if (begin == end) continue;
    Moments moments;
    Point a = get_point(end - 1) - anchor;
    for (int64_t i = begin; i < end; ++i) {
      const Point b = get_point(i) - anchor;
      moments.add_edge(a, b);
      a = b;
      vertex_sum.x += b.x;
      vertex_sum.y += b.y;
    }
    total.add_part(moments, polygons.holes[part]);
  }
  return total;
}

CPSEG_INLINE Point compute_centroid(const Polygons& polygons, int64_t instance, const Box& box) {
  const int64_t first = polygons.get_first_point(instance),
                count = polygons.get_first_point(instance + 1) - first;
  const Point anchor = polygons.points[first].clamped();
  Point vertex_sum{0, 0};
  const Moments total = compute_moments(polygons, instance, box, vertex_sum);
  const Point offset = total.centroid(box, {vertex_sum.x / count, vertex_sum.y / count});
  return {anchor.x + offset.x, anchor.y + offset.y};
}

}  // namespace cpseg::cpu
