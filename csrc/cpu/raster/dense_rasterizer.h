#pragma once

#include "core/tensor.h"
#include "cpu/raster/rle.h"

namespace cpseg::cpu {

// Converts column-major runs to row-major pixels. Bucket-sorts the span endpoints by row, applies them to a
// line buffer, and copies that buffer to each row. Only the mask's box is written and the canvas is never
// read, so each lazily zeroed page faults at most once.
class DenseRasterizer {
 public:
  // `pixels` must be zero-initialized.
  void rasterize(RleMask mask, Size size, uint8_t* pixels) {
    const PixelBox box = compute_bounding_box(mask, size.height);
    if (box.empty()) return;
    const int width = box.x1 - box.x0, height = box.y1 - box.y0;

    int64_t* ends = row_ends_.resize(height + 2);
    std::fill_n(ends, height + 2, 0);
    for_each_span(mask, size.height, [&](Span span) {
      ++ends[span.top - box.y0 + 1];
      ++ends[span.bottom - box.y0 + 1];
    });
    for (int row = 0; row <= height; ++row) ends[row + 1] += ends[row];
    int* columns = columns_.resize(ends[height + 1]);
    for_each_span(mask, size.height, [&](Span span) {
      columns[ends[span.top - box.y0]++] = columns[ends[span.bottom - box.y0]++] = span.column - box.x0;
    });

    uint8_t* line = line_.resize(width);
    std::fill_n(line, width, 0);
    int64_t i = 0;
    for (int row = 0; row < height; ++row) {
      for (; i < ends[row]; ++i) line[columns[i]] ^= 1;
      memcpy(pixels + int64_t{box.y0 + row} * size.width + box.x0, line, width);
    }
  }

 private:
  Buffer<int64_t> row_ends_;
  Buffer<int> columns_;
  Buffer<uint8_t> line_;
};

// Like build_rle_batch(), but writes into the zero-initialized dense `masks` [N,H,W].
template <class Scratch, class BuildMask>
void rasterize_dense(const Tensor& masks, BuildMask build_mask) {
  struct ThreadState {
    Scratch scratch;
    Bounds bounds;
    DenseRasterizer rasterizer;
  };
  const Size size{int(masks.size[1]), int(masks.size[2])};
  parallel_for<ThreadState>(masks.size[0], compute_dense_grain(size), [&](int64_t i, ThreadState& state) {
    // Reverse order leaves the first masks in cache for the consumer.
    const int64_t n = masks.size[0] - 1 - i;
    state.bounds.clear();
    build_mask(n, state.scratch, state.bounds);
    state.rasterizer.rasterize(state.bounds, size, masks.as<uint8_t>() + n * size.area());
  });
}

}  // namespace cpseg::cpu
