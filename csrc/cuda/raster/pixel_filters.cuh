// Filters on an outline's pixels. Rasterization and fusion are the same kernels with different filters.
// `filter.bind(n, box)` returns the filter of instance n, and empties `box` to drop the instance.
#pragma once

#include "core/sampling.h"
#include "core/tensor.h"
#include "cuda/common/collectives.cuh"

namespace cpseg::cuda {

struct IdentityFilter {
  CPSEG_DEVICE IdentityFilter bind(int64_t, Box&) const { return {}; }
  CPSEG_DEVICE bool is_identity() const { return true; }
  CPSEG_DEVICE uint32_t apply(uint32_t pixels, int, int) const { return pixels; }
};

// Keeps the pixels at which an instance's channel of `maps` [C,h,w] exceeds the threshold.
template <class T>
struct FusionFilter {
  const T* maps;
  const int64_t* labels;
  int64_t channel_count, channel_stride, row_stride, column_stride;
  Size map_size;
  Sampling sampling;
  double min_size;

  FusionFilter(const T* data, const Tensor& semantic, const Tensor& labels, Sampling sampling,
               double min_size)
      : maps(data),
        labels(labels.as<int64_t>()),
        channel_count(semantic.size[0]),
        channel_stride(semantic.stride[0]),
        row_stride(semantic.stride[1]),
        column_stride(semantic.stride[2]),
        map_size{int(semantic.size[1]), int(semantic.size[2])},
        sampling(sampling),
        min_size(min_size) {}

  struct PixelFilter {
    const FusionFilter& fusion;
    const T* map;  // null for an instance that is not fused

    CPSEG_DEVICE bool is_identity() const { return !map; }

    // `pixels` are the 32 rows of `column` from `top`.
    CPSEG_DEVICE uint32_t apply(uint32_t pixels, int column, int top) const {
      if (!map || !pixels) return pixels;
      const Tap x = compute_tap(column, fusion.sampling.x, fusion.map_size.width);
      const T *left = map + x.lower * fusion.column_stride, *right = map + x.upper * fusion.column_stride;
      const auto sample_map_row = [&](int row) {
        const int64_t offset = row * fusion.row_stride;
        return interpolate(clamp_logit(to_float(left[offset])), clamp_logit(to_float(right[offset])),
                           x.weight);
      };
      const auto compute_row_tap = [&](int bit) {
        return compute_tap(top + bit, fusion.sampling.y, fusion.map_size.height);
      };
      const float threshold = fusion.sampling.threshold;
      const int first_bit = find_lowest_bit(pixels), last_bit = find_highest_bit(pixels);

      // If all the map rows under the band are on one side of the threshold, so is every pixel between them.
      const int first_row = compute_row_tap(first_bit).lower;
      const int row_count = compute_row_tap(last_bit).upper + 1 - first_row;
      if (row_count <= last_bit - first_bit) {
        int above_count = 0;
#pragma unroll 4
        for (int row = 0; row < row_count; ++row) above_count += sample_map_row(first_row + row) > threshold;
        if (above_count == 0 || above_count == row_count) return above_count ? pixels : 0;
      }

      uint32_t is_above = 0;
#pragma unroll 4
      for (int bit = first_bit; bit <= last_bit; ++bit) {
        const Tap y = compute_row_tap(bit);
        const float logit = interpolate(sample_map_row(y.lower), sample_map_row(y.upper), y.weight);
        is_above |= uint32_t{logit > threshold} << bit;
      }
      return pixels & is_above;
    }
  };

  CPSEG_DEVICE PixelFilter bind(int64_t instance, Box& box) const {
    const int64_t label = labels[instance];
    if (label < 0 || label >= channel_count) box = {};
    return {*this, !box.empty() && should_fuse(box, min_size) ? maps + label * channel_stride : nullptr};
  }
};

}  // namespace cpseg::cuda
