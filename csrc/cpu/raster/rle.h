// Run-length encoded masks: the sorted positions `column * height + row` at which the value changes.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/common/buffer.h"
#include "cpu/common/parallel.h"

namespace cpseg::cpu {

using Bounds = Buffer<int64_t>;

// Appends `position`, or removes the last bound if it is equal, which joins adjacent runs. Returns the new
// end.
CPSEG_INLINE int64_t* toggle_bound(const int64_t* begin, int64_t* end, int64_t position) {
  if (end != begin && end[-1] == position) return end - 1;
  *end = position;
  return end + 1;
}

// A non-owning view of one mask's bounds.
struct RleMask {
  const int64_t *begin, *end;

  RleMask(const int64_t* begin, const int64_t* end) : begin(begin), end(end) {}
  RleMask(const Bounds& bounds) : begin(bounds.begin()), end(bounds.end()) {}
  int64_t size() const { return end - begin; }
};

inline bool is_valid(RleMask mask, Size size) {
  int64_t is_unsorted = 0;
  for (int64_t i = 1; i < mask.size(); ++i) is_unsorted |= mask.begin[i] <= mask.begin[i - 1];
  return !mask.size() ||
         (mask.size() % 2 == 0 && !is_unsorted && mask.begin[0] >= 0 && mask.end[-1] <= size.area());
}

// Mirrors the Python class `RLE`.
struct RLE {
  const int64_t* bounds;  // [R]
  const int64_t* starts;  // [N + 1], into bounds
  int64_t count;          // N
  Size size;

  // Validates mask n, because users can construct an RLE. Validating on access reuses the reading thread's
  // cache.
  RleMask operator[](int64_t n) const {
    const RleMask mask(bounds + starts[n], bounds + starts[n + 1]);
    if (is_valid(mask, size)) return mask;
    throw std::invalid_argument(
        "the bounds of mask " + std::to_string(n) +
        " must have even length and be strictly increasing within [0, height * width]");
  }
  int64_t get_mean_bound_count() const { return count ? starts[count] / count : 0; }
};

// The `bounds` and `starts` of an RLE, as kernels return them.
using RleBuffers = std::pair<Bounds, Buffer<int64_t>>;

// Builds `count` masks in parallel with `build_mask(n, scratch, bounds)` and concatenates them.
template <class Scratch = NoScratch, class BuildMask>
RleBuffers build_rle_batch(int64_t count, int64_t grain, BuildMask build_mask) {
  std::vector<Bounds> masks(count);
  parallel_for<Scratch>(count, grain, [&](int64_t n, Scratch& scratch) {
    Bounds bounds;  // thread-local, to avoid false sharing in `masks`
    build_mask(n, scratch, bounds);
    masks[n] = std::move(bounds);
  });
  Buffer<int64_t> starts(count + 1);
  starts[0] = 0;
  for (int64_t n = 0; n < count; ++n) starts[n + 1] = starts[n] + masks[n].size();
  Bounds bounds(starts[count]);
  parallel_for(count, compute_grain(1 << 17, starts[count] / maximum<int64_t>(count, 1)),
               [&](int64_t n) { std::copy(masks[n].begin(), masks[n].end(), bounds.begin() + starts[n]); });
  return {std::move(bounds), std::move(starts)};
}

// A chunk spans several huge pages, because threads that fault on the same huge page would each zero it.
inline int64_t compute_dense_grain(Size size) {
  return minimum<int64_t>(compute_grain(1 << 23, size.area()), 8);
}

// Rows [top, bottom) of one column.
struct Span {
  int column, top, bottom;
};

// Splits the runs at column boundaries and calls `visit(span)` for each span, in order.
template <class Visit>
CPSEG_INLINE void for_each_span(RleMask mask, int height, Visit visit) {
  int64_t column = -1, column_start = -int64_t{height};
  for (const int64_t* run = mask.begin; run < mask.end; run += 2) {
    for (int64_t start = run[0]; start < run[1]; start = column_start + height) {
      if (start >= column_start + height) {
        column = start < column_start + 2 * height ? column + 1 : start / height;
        column_start = column * height;
      }
      visit(
          Span{int(column), int(start - column_start), int(minimum<int64_t>(run[1] - column_start, height))});
    }
  }
}

// Pixels [x0, x1) x [y0, y1).
struct PixelBox {
  int x0 = 0, y0 = 0, x1 = 0, y1 = 0;

  bool empty() const { return x0 >= x1 || y0 >= y1; }
};

// Requires 0 <= position < 2^52. Unlike a cast, this vectorizes without AVX-512.
CPSEG_INLINE double to_double(int64_t position) {
  return bit_cast<double>(position | int64_t{0x433} << 52) - 0x1p52;
}

// Uses a division per run, so it takes O(runs) time, where for_each_span() takes O(covered columns).
inline PixelBox compute_bounding_box(RleMask mask, int height) {
  if (!mask.size()) return {};
  const double inverse_height = 1.0 / height;
  double top = height, last_row = 0;
#pragma omp simd reduction(min : top) reduction(max : last_row)
  for (int64_t i = 0; i < mask.size(); i += 2) {
    const double start = to_double(mask.begin[i]), stop = to_double(mask.begin[i + 1] - 1);
    const double column_start = double(int((start + 0.5) * inverse_height)) * height;
    top = minimum(top, stop - column_start >= height ? 0 : start - column_start);
    last_row = maximum(last_row, stop - column_start);
  }
  return {int(mask.begin[0] / height), int(top), int((mask.end[-1] - 1) / height + 1),
          int(minimum<double>(last_row + 1, height))};
}

inline int64_t compute_area(RleMask mask) {
  int64_t total = 0;
  for (int64_t i = 0; i < mask.size(); i += 2) total += mask.begin[i + 1] - mask.begin[i];
  return total;
}

}  // namespace cpseg::cpu
