// Upsampling, thresholding and run-length encoding of a map in one step.
#pragma once

#include "core/sampling.h"
#include "core/tensor.h"
#include "cpu/raster/rle.h"

namespace cpseg::cpu {

// A rectangular part of a float32 map. Cell (y, x) is `data[(y - y0) * pitch + x - x0]`.
struct MapTile {
  const float* data;
  int64_t pitch;
  int y0, x0;
  Size map_size;

  const float* get_pointer(int y, int x) const { return data + (y - y0) * pitch + (x - x0); }
};

// Returns the cells that the pixels of the non-empty `window` interpolate.
inline PixelBox find_cells(PixelBox window, Sampling sampling, Size map_size) {
  return {compute_tap(window.x0, sampling.x, map_size.width).lower,
          compute_tap(window.y0, sampling.y, map_size.height).lower,
          compute_tap(window.x1 - 1, sampling.x, map_size.width).upper + 1,
          compute_tap(window.y1 - 1, sampling.y, map_size.height).upper + 1};
}

// Copies `cells` of one channel of `maps` [C,h,w] to float32 rows that are `pitch` elements apart.
void copy_cells(const Tensor& maps, int64_t channel, PixelBox cells, float* destination, int64_t pitch);

// Returns the pixels whose centers lie in row `n` of `boxes`. A NaN leaves none.
PixelBox load_window(const Tensor& boxes, int64_t n, Size size);

// Encodes the pixels of a window whose samples exceed the threshold, in time proportional to the number of
// cells plus the length of the mask's outline.
//
// An interval is the canvas rows between two adjacent map rows. Within it a column's samples are monotonic,
// so the column crosses the threshold at most once, and only if its values on the two map rows are on
// opposite sides. The sampler processes strips of one column per vector lane, and evaluates only the
// intervals whose cells under the strip are on both sides.
class MapSampler {
 public:
  // `tile` contains find_cells() of the non-empty `window`. `bounds` is empty, and `height` is the canvas's.
  void threshold_tile(const MapTile& tile, Sampling sampling, PixelBox window, int height, Bounds& bounds);

  // The same for one channel of `maps` [C,h,w], with any strides and floating-point type, and any `window`.
  void threshold_map(const Tensor& maps, int64_t channel, Sampling sampling, PixelBox window, int height,
                     Bounds& bounds);

 private:
  struct Strip;

  void classify_cells(const MapTile& tile, float threshold);
  void tabulate_rows(Axis axis, PixelBox window, int map_height);
  bool select_intervals(int first_cell, int last_cell);
  template <class InterpolateRow>
  void encode_strip(const Strip& strip, InterpolateRow interpolate_row, Bounds& bounds);

  PixelBox cells_;               // find_cells() of the window; map rows below are relative to cells_.y0
  Buffer<uint32_t> cell_words_;  // [bands, word_pitch_]: one bit for each cell above the threshold
  int word_pitch_;               // the number of cell columns, rounded up to whole vectors
  Buffer<uint32_t> intervals_;   // [bands]: one bit for each map row that ends an interval to evaluate
  Buffer<int> interval_starts_;  // per map row: the first window row at or below it
  Buffer<int> row_cells_;        // per window row: its upper map row
  Buffer<float> row_weights_;    // per window row: the weight of its lower map row
  Buffer<int> crossings_;        // of one strip, as `(lane * height + row) * kLanes + lane`
  Buffer<float> converted_cells_;
};

}  // namespace cpseg::cpu
