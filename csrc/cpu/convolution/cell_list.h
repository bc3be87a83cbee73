// The cells that a convolution computes: pixels or Winograd tiles, all of them or those in given regions.
#pragma once

#include <algorithm>
#include <vector>

#include "core/tensor.h"

namespace cpseg::cpu {

// A cell of a batch of grids.
struct GridPosition {
  int64_t image;
  int y, x;
};

// Cells in row-major order, stored as runs within rows.
class CellList {
 public:
  // A cell covers `side` x `side` pixels of `output` [B,C,H,W]. `regions` is as in `convolve`.
  CellList(const Tensor& output, int side, const Tensor& regions) {
    const int height = ceil_div<int64_t>(output.size[2], side),
              width = ceil_div<int64_t>(output.size[3], side);
    const std::vector<char> mask = rasterize_regions(regions, output.size[0], height, width, side);
    for (int64_t image = 0; image < output.size[0]; ++image) {
      for (int y = 0; y < height; ++y) {
        if (!regions) {
          add_run({image, y, 0}, width);
          continue;
        }
        const char *row = mask.data() + (image * height + y) * width, *end = row + width;
        for (const char *first, *last = row; (first = std::find(last, end, 1)) < end;) {
          last = std::find(first, end, 0);
          add_run({image, y, int(first - row)}, last - first);
        }
      }
    }
  }

  int64_t size() const { return offsets_.back(); }

  // Calls `body(offset, position, length)` for each run of the `count` cells from index `first`.
  template <class Body>
  CPSEG_INLINE void for_each_run(int64_t first, int count, Body body) const {
    int64_t run = std::upper_bound(offsets_.begin(), offsets_.end(), first) - offsets_.begin() - 1;
    for (int offset = 0, length; offset < count; offset += length, ++run) {
      const GridPosition start = starts_[run];
      length = minimum<int64_t>(count - offset, offsets_[run + 1] - first - offset);
      body(offset, GridPosition{start.image, start.y, start.x + int(first + offset - offsets_[run])}, length);
    }
  }

 private:
  static std::vector<char> rasterize_regions(const Tensor& regions, int64_t batch_size, int height, int width,
                                             int side) {
    std::vector<char> mask(regions ? batch_size * height * width : 0);
    for (int64_t n = 0; n < regions.size[0]; ++n) {
      const int64_t* region = regions.as<int64_t>() + 5 * n;
      const auto get_first = [&](int i, int limit) { return clamp<int64_t>(region[i] / side, 0, limit); };
      const auto get_end = [&](int i, int limit) {
        return clamp<int64_t>((region[i] + side - 1) / side, 0, limit);
      };
      const int64_t left = get_first(1, width), length = get_end(3, width) - left;
      for (int64_t y = get_first(2, height); y < get_end(4, height); ++y)
        std::fill_n(mask.begin() + (region[0] * height + y) * width + left, length, 1);
    }
    return mask;
  }

  void add_run(GridPosition start, int length) {
    starts_.push_back(start);
    offsets_.push_back(size() + length);
  }

  std::vector<GridPosition> starts_;
  std::vector<int64_t> offsets_{0};  // the index of each run's first cell, and the total
};

}  // namespace cpseg::cpu
