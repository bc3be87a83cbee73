// Assignment of feature pyramid locations to instances.
#pragma once

#include "core/polygons.h"
#include "core/tensor.h"

namespace cpseg {

constexpr int kMaxLevels = 8;
constexpr int64_t kBackground = -1, kIgnored = -2;

struct Level {
  int stride, rows, columns;
  int64_t start;        // index of the level's first location within one image
  double lower, upper;  // regression range: bounds on a location's largest distance to a box side

  CPSEG_INLINE double position(int cell) const { return double(cell) * stride + stride / 2; }
  CPSEG_INLINE Point location(int row, int column) const { return {position(column), position(row)}; }
  CPSEG_INLINE int64_t index(int row, int column) const { return start + int64_t{row} * columns + column; }

  // Returns false only if no location inside a box with this `longer_side` is in the regression range. The
  // margin of 1 covers rounding.
  CPSEG_INLINE bool may_match_size(double longer_side) const {
    return lower <= longer_side + 1 && upper >= longer_side / 2 - 1;
  }

  // Returns the last cell whose position is <= `coordinate`, clamped to [0, cell_count).
  CPSEG_INLINE int floor_to_cell(double coordinate, int cell_count) const {
    return int(clamp((coordinate - stride / 2) / stride, 0.0, cell_count - 1.0));
  }
};

struct Pyramid {
  Level levels[kMaxLevels];
  int level_count;
  int64_t location_count;  // per image

  CPSEG_INLINE int find_level(int64_t index) const {
    int level_index = level_count - 1;
    while (levels[level_index].start > index) --level_index;
    return level_index;
  }

  CPSEG_INLINE Point location(int64_t index) const {
    const int level_index = find_level(index);
    const int64_t cell = index - levels[level_index].start;
    return levels[level_index].location(int(cell / levels[level_index].columns),
                                        int(cell % levels[level_index].columns));
  }
};

CPSEG_INLINE bool is_strictly_inside(const Box& box, Point point) {
  return box.x0 < point.x && point.x < box.x1 && box.y0 < point.y && point.y < box.y1;
}

// Rounds to a multiple of 2^-20 pixels to remove summation error. The centroid of a symmetric shape is often
// exactly one sampling radius from a location, and every backend must select the same locations.
CPSEG_INLINE Point round_centroid(Point centroid) {
  return {std::rint(centroid.x * 0x1p20) * 0x1p-20, std::rint(centroid.y * 0x1p20) * 0x1p-20};
}

// The properties of an instance that assignment depends on.
struct InstanceGeometry {
  Box box;
  Point center;  // result of round_centroid()

  CPSEG_INLINE bool is_positive_candidate(Point point, const Level& level, double radius) const {
    const double max_side_distance =
        maximum(maximum(point.x - box.x0, box.x1 - point.x), maximum(point.y - box.y0, box.y1 - point.y));
    const double center_distance = maximum(std::fabs(point.x - center.x), std::fabs(point.y - center.y));
    return is_strictly_inside(box, point) && center_distance < radius * level.stride &&
           level.lower <= max_side_distance && max_side_distance <= level.upper;
  }

  CPSEG_INLINE double squared_distance(Point point) const {
    const Point delta = point - center;
    return delta.x * delta.x + delta.y * delta.y;
  }
};

// Mirrors the Python class `PolarTargets`. All tensors are contiguous. `offsets` is None in ray mode.
struct PolarTargets {
  Tensor labels, valid, index, instance, origins, distances, offsets, centerness;
};

}  // namespace cpseg
