#pragma once

#include <algorithm>
#include <vector>

#include "core/polygons.h"
#include "cpu/common/buffer.h"

namespace cpseg::cpu {

// A spatial index over a uniform grid. Each box is listed in every cell that it overlaps.
class BoxGrid {
 public:
  // The cell size is at least `min_cell_size`, and the number of cells is O(`count`).
  BoxGrid(Point extent, double count, double min_cell_size)
      : scale_(1 / std::max({min_cell_size, std::sqrt(extent.x * extent.y / count),
                             maximum(extent.x, extent.y) / count})),
        columns_(extent.x * scale_ + 1),
        rows_(extent.y * scale_ + 1),
        cells_(columns_ * rows_) {}

  // Creates an empty grid whose cell size makes the average of `boxes` overlap at most four cells.
  static BoxGrid create_for_boxes(const std::vector<Box>& boxes) {
    Point extent{1, 1};
    double area = 0, perimeter = 0;
    for (const Box& box : boxes) {
      const Point max_corner{clamp(box.x1, 0.0, kMaxCoordinate), clamp(box.y1, 0.0, kMaxCoordinate)};
      const double width = clamp(max_corner.x - box.x0, 0.0, max_corner.x),
                   height = clamp(max_corner.y - box.y0, 0.0, max_corner.y);
      extent = {maximum(extent.x, max_corner.x), maximum(extent.y, max_corner.y)};
      area += width * height;
      perimeter += 2 * (width + height);
    }
    const double count = maximum<double>(boxes.size(), 1);
    return {extent, count, maximum(std::sqrt(area / count), perimeter / (4 * count))};
  }

  void add(const Box& box, int64_t id) {
    for (int64_t i = to_row(box.y0); i <= to_row(box.y1); ++i)
      for (int64_t j = to_column(box.x0); j <= to_column(box.x1); ++j)
        cells_[i * columns_ + j].push_back({box, id});
  }

  // Calls `predicate(id, intersection)` once for each box that intersects `box` and has id >= `min_id`, until
  // a call returns true. Requires that boxes were added in order of id.
  template <class Predicate>
  bool any_intersecting(const Box& box, int64_t min_id, Predicate predicate) const {
    for (int64_t i = to_row(box.y0), bottom = to_row(box.y1); i <= bottom; ++i) {
      for (int64_t j = to_column(box.x0), right = to_column(box.x1); j <= right; ++j) {
        const Buffer<Entry>& cell = cells_[i * columns_ + j];
        for (int64_t n = cell.size(); n-- && cell[n].id >= min_id;) {
          if (!boxes_intersect(box, cell[n].box)) continue;
          const Box intersection =
              intersect_boxes(box, cell[n].box);  // only the cell of its (x0, y0) reports it
          if (to_row(intersection.y0) == i && to_column(intersection.x0) == j &&
              predicate(cell[n].id, intersection))
            return true;
        }
      }
    }
    return false;
  }

 private:
  struct Entry {
    Box box;
    int64_t id;
  };

  int64_t to_column(double x) const { return clamp<double>(x * scale_, 0, columns_ - 1); }
  int64_t to_row(double y) const { return clamp<double>(y * scale_, 0, rows_ - 1); }

  double scale_;
  int64_t columns_, rows_;
  std::vector<Buffer<Entry>> cells_;
};

}  // namespace cpseg::cpu
