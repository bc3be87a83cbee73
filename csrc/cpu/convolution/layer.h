// The operands of `convolve`, as both algorithms read and write them.
#pragma once

#include <vector>

#include "cpu/convolution/block_product.h"
#include "cpu/convolution/cell_list.h"

namespace cpseg::cpu {

// A channels-last tensor [B,C,H,W].
struct FeatureMap {
  float* data;
  int64_t batch_size;
  int channel_count, height, width;

  explicit FeatureMap(const Tensor& tensor)
      : data(tensor.as<float>()),
        batch_size(tensor.size[0]),
        channel_count(tensor.size[1]),
        height(tensor.size[2]),
        width(tensor.size[3]) {}

  CPSEG_INLINE float* get_pixel(int64_t image, int y, int x) const {
    return data + ((image * height + y) * width + x) * channel_count;
  }

  // Queues the part of a rectangle of pixels that lies inside the map.
  void prefetch_rectangle(int64_t image, int top, int left, int row_count, int column_count,
                          PrefetchQueue& queue) const {
    const int first = maximum(left, 0), count = minimum(left + column_count, width) - first;
    for (int y = maximum(top, 0); y < minimum(top + row_count, height); ++y)
      queue.push_range(get_pixel(image, y, first), int64_t{count} * channel_count);
  }
};

// The bias, the ReLU and the addend for one vector of output channels.
struct OutputWriter {
  FeatureMap output, addend;
  int addend_shift, first_channel, lane_count;
  Floats bias, lower_bound;
  int first_filter;  // the row of the weights that computes `first_channel`
  // The sum at (y, x) of the convolution's grid is written to (y, x) * upscale_factor + (shift_y, shift_x).
  int upscale_factor = 1, shift_y = 0, shift_x = 0;

  // Writes `count` pixels of one row from `sums`, which are `stride` vectors apart.
  CPSEG_INLINE void write_run(GridPosition start, int count, const Floats* sums, int stride) const {
    if (upscale_factor > 1) {
      start = {start.image, start.y * upscale_factor + shift_y, start.x * upscale_factor + shift_x};
      if (start.y >= output.height) return;
      count -= start.x + (count - 1) * upscale_factor >= output.width;
    }
    lane_count == kLanes ? write_lanes(start, count, sums, stride, AllLanes())
                         : write_lanes(start, count, sums, stride, lane_count);
  }

  template <class Lanes>
  CPSEG_INLINE void write_lanes(GridPosition start, int count, const Floats* sums, int stride,
                                Lanes lanes) const {
    const Floats offset = bias, bound = lower_bound;  // copies, because the stores may alias the fields
    const int factor = upscale_factor;
    const int64_t pixel_stride = output.channel_count, step = factor * pixel_stride;
    float* destination = output.get_pixel(start.image, start.y, start.x) + first_channel;
    const auto activate = [&](int i) { return maximum(bound, sums[i * stride] + offset); };  // keeps NaN
    if (!addend.data) {
      for (int i = 0; i < count; ++i) store_floats(destination + i * step, activate(i), lanes);
      return;
    }
    const int shift = addend_shift;
    const float* addend_row = addend.get_pixel(start.image, start.y >> shift, 0) + first_channel;
    for (int i = 0; i < count; ++i) {
      const Floats term = load_floats(addend_row + ((start.x + i * factor) >> shift) * pixel_stride, lanes);
      store_floats(destination + i * step, activate(i) + term, lanes);
    }
  }
};

struct ConvolutionLayer {
  FeatureMap input, output;
  Tensor weight;
  int stride;
  std::vector<float> gains;           // by lane of `writers`: the batch norm's factor
  std::vector<OutputWriter> writers;  // by vector of output channels

  // Returns the weights of a vector of output channels, times their gains. Lanes past the last channel are 0.
  CPSEG_INLINE Floats load_weights(int vector, int channel, int y, int x) const {
    const int64_t* strides = weight.stride;
    const float* source = weight.as<float>() + channel * strides[1] + y * strides[2] + x * strides[3];
    const int64_t first = writers[vector].first_filter, last = weight.size[0] - 1;
    Floats values;
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = source[minimum(first + lane, last) * strides[0]];
    return values * load_floats(gains.data() + vector * kLanes);
  }
};

}  // namespace cpseg::cpu
