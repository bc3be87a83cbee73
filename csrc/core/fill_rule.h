// COCO's fill rule in closed form. pycocotools steps along each edge on a subpixel grid with 5 steps per
// pixel; the row at which an edge crosses a column's center can be computed directly. A pixel is inside a
// part if an odd number of crossings lie at or above it.
//
// The rule depends on the rounding of every product and sum: compile without fused multiply-add.
#pragma once

#include "core/polygons.h"

namespace cpseg {

// A vertex on the subpixel grid.
struct SubpixelPoint {
  int x, y;
};

CPSEG_INLINE int to_subpixel(double coordinate) { return int(5 * coordinate + 0.5); }

CPSEG_INLINE SubpixelPoint to_subpixel(Point point) {
  const Point p = point.clamped();
  return {to_subpixel(p.x), to_subpixel(p.y)};
}

// Returns the first pixel whose center is >= `subpixel`, clamped to [0, extent].
CPSEG_INLINE int to_pixel(int subpixel, int extent) {
  return minimum(int(unsigned(maximum(subpixel + 2, 0)) / 5), extent);
}

// An edge has one crossing in each column of [to_pixel(min x), to_pixel(max x)).
struct Edge {
  double x0, y0;  // the endpoint at which stepping starts
  double slope;   // dy/dx if shallow, dx/dy if steep
  double dy_dx;
  bool is_steep;

  Edge() = default;

  // Requires a.x != b.x.
  CPSEG_INLINE Edge(SubpixelPoint a, SubpixelPoint b) {
    const double dx = b.x - a.x, dy = b.y - a.y;
    is_steep = std::fabs(dx) < std::fabs(dy);
    const bool is_reversed = (is_steep ? dy : dx) < 0;
    x0 = is_reversed ? b.x : a.x;
    y0 = is_reversed ? b.y : a.y;
    dy_dx = dy / dx;
    slope = is_steep ? dx / dy : dy_dx;
  }

  // Uses the step with the smaller y of the two that are adjacent to the column's center.
  CPSEG_INLINE int compute_shallow_row(int column, int height) const {
    const double step = 5 * column + (slope < 0 ? 3 : 2) - x0;
    return to_pixel(int(y0 + slope * step + 0.5), height);
  }

  // Uses the last step before the column's center: estimated, then corrected with pycocotools' arithmetic.
  CPSEG_INLINE int compute_steep_row(int column, int height) const {
    const double center = 5 * column + 3;
    const int nearest_step = int(clamp((center - 0.5 - x0) * dy_dx + 0.5, 0.0, 16 * kMaxCoordinate));
    const bool is_past_center = (x0 + slope * nearest_step + 0.5 >= center) == (slope > 0);
    return to_pixel(int(y0) + nearest_step - is_past_center, height);
  }

  CPSEG_INLINE int compute_crossing_row(int column, int height) const {
    return is_steep ? compute_steep_row(column, height) : compute_shallow_row(column, height);
  }
};

}  // namespace cpseg
