// Ragged polygon batches, bounding boxes and centroids.
#pragma once

#include "core/base.h"

namespace cpseg {

constexpr double kMaxCoordinate = 1 << 20;

struct Point {
  double x, y;

  CPSEG_INLINE bool is_finite() const { return (x - x) + (y - y) == 0; }
  CPSEG_INLINE Point clamped() const {
    return {clamp(x, -kMaxCoordinate, kMaxCoordinate), clamp(y, -kMaxCoordinate, kMaxCoordinate)};
  }
  CPSEG_INLINE Point operator-(Point other) const { return {x - other.x, y - other.y}; }
};

struct Box {
  double x0 = HUGE_VAL, y0 = HUGE_VAL, x1 = -HUGE_VAL, y1 = -HUGE_VAL;

  CPSEG_INLINE void add(Point p) {
    x0 = minimum(x0, p.x);
    y0 = minimum(y0, p.y);
    x1 = maximum(x1, p.x);
    y1 = maximum(y1, p.y);
  }
  CPSEG_INLINE bool empty() const { return x0 > x1; }
  CPSEG_INLINE double width() const { return x1 - x0; }
  CPSEG_INLINE double height() const { return y1 - y0; }
  CPSEG_INLINE double area() const { return width() * height(); }
};

CPSEG_INLINE bool boxes_intersect(const Box& a, const Box& b) {
  return (a.x0 <= b.x1) & (b.x0 <= a.x1) & (a.y0 <= b.y1) & (b.y0 <= a.y1);
}

// Requires boxes_intersect(a, b).
CPSEG_INLINE Box intersect_boxes(const Box& a, const Box& b) {
  return {maximum(a.x0, b.x0), maximum(a.y0, b.y0), minimum(a.x1, b.x1), minimum(a.y1, b.y1)};
}

// Mirrors the Python class `Polygons`.
struct Polygons {
  const Point* points;              // [V]
  const int64_t* part_starts;       // [P + 1], into points
  const int64_t* instance_starts;   // [N + 1], into parts
  const bool* holes;                // [P]
  int64_t count;                    // N
  int64_t part_count, point_count;  // P, V

  CPSEG_INLINE int64_t get_first_point(int64_t instance) const {
    return part_starts[instance_starts[instance]];
  }
};

// Shoelace sums. Callers pass points relative to the instance's first point, which limits cancellation.
struct Moments {
  double twice_area = 0, x = 0, y = 0;

  CPSEG_INLINE void add_edge(Point a, Point b) {
    const double cross = a.x * b.y - a.y * b.x;
    twice_area += cross;
    x += (a.x + b.x) * cross;
    y += (a.y + b.y) * cross;
  }

  // Adds a part's moments, or subtracts a hole's, regardless of winding direction.
  CPSEG_INLINE void add_part(const Moments& part, bool is_hole) {
    const double sign = ((part.twice_area > 0) - (part.twice_area < 0)) * (is_hole ? -1 : 1);
    twice_area += sign * part.twice_area;
    x += sign * part.x;
    y += sign * part.y;
  }

  // Falls back to `mean_vertex` if the area is within the rounding error of collinear points.
  CPSEG_INLINE Point centroid(const Box& box, Point mean_vertex) const {
    const double area_epsilon = 1e-10 * (box.width() * box.width() + box.height() * box.height());
    return twice_area > area_epsilon ? Point{x / (3 * twice_area), y / (3 * twice_area)} : mean_vertex;
  }
};

}  // namespace cpseg
