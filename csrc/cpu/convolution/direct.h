// Convolution as a matrix product of input windows, which are copied one block of pixels at a time.
#pragma once

#include "cpu/common/parallel.h"
#include "cpu/convolution/layer.h"

namespace cpseg::cpu {

// Copies `count` windows of side `side` that lie inside `input`, from `source` on, to consecutive rows of a
// block. A row has a segment for each row of its window.
CPSEG_INLINE void copy_inner_windows(const FeatureMap& input, const float* source, int side, int stride,
                                     int count, Floats* rows) {
  const int64_t step = int64_t{stride} * input.channel_count;
  for (int y = 0; y < side; ++y, source += int64_t{input.width} * input.channel_count) {
    for_each_vector(side * input.channel_count, [&](int i, auto lanes) {
      for (int row = 0; row < count; ++row) rows[row] = load_floats(source + row * step + i, lanes);
      rows += kBlockRows;
    });
  }
}

// The same for one window at (`top`, `left`), with zeros outside `input`.
inline void copy_padded_window(const FeatureMap input, int64_t image, int top, int left, int side,
                               Floats* row) {
  const int channel_count = input.channel_count, length = side * channel_count;
  for (int y = top; y < top + side; ++y) {
    // The part of the segment that lies in the image.
    const int begin = maximum(-left, 0) * channel_count;
    const int end = y < 0 || y >= input.height ? 0 : minimum(side, input.width - left) * channel_count;
    for (int i = 0; i < length; i += kLanes, row += kBlockRows) {
      *row = Floats{};
      if (const int first = maximum(i, begin), count = minimum(i + kLanes, end) - first; count > 0) {
        const float* source = input.get_pixel(image, y, 0) + (int64_t{left} * channel_count + first);
        store_floats(reinterpret_cast<float*>(row) + (first - i), load_floats(source, count), count);
      }
    }
  }
}

// Fills `length` rows of `block` with the windows of a run of output pixels from `pixel` on.
inline void copy_windows(const ConvolutionLayer& layer, GridPosition pixel, int length, Floats* block) {
  const FeatureMap input = layer.input;
  const int side = layer.weight.size[2], stride = layer.stride, top = pixel.y * stride - side / 2;
  for (int row = 0, count; row < length; row += count) {
    const int left = (pixel.x + row) * stride - side / 2;
    if (top >= 0 && left >= 0 && top + side <= input.height && left + side <= input.width) {
      count = minimum(length - row, (input.width - side - left) / stride + 1);
      copy_inner_windows(input, input.get_pixel(pixel.image, top, left), side, stride, count, block + row);
    } else {
      count = 1;
      copy_padded_window(input, pixel.image, top, left, side, block + row);
    }
  }
}

// Computes kWidth vectors of output channels at a time.
template <int kWidth>
void convolve_directly(const ConvolutionLayer& layer, const CellList& pixels) {
  const int side = layer.weight.size[2], channel_count = layer.input.channel_count;
  const int vector_count = layer.writers.size(), depth = side * side * channel_count;

  VectorBuffer weight_buffer;
  Floats* const weights = weight_buffer.resize(int64_t{vector_count} * depth);  // [group][depth][kWidth]
  parallel_for(vector_count, compute_grain(1 << 9, depth), [&](int64_t vector) {
    Floats* destination = weights + vector / kWidth * kWidth * depth + vector % kWidth;
    for (int tap = 0; tap < side * side; ++tap)
      for (int channel = 0; channel < channel_count; ++channel, destination += kWidth)
        *destination = layer.load_weights(vector, channel, tap / side, tap % side);
  });

  const int stride = layer.stride, factor = layer.writers[0].upscale_factor;
  const int block_length = side * count_vectors(side * channel_count) * kBlockRows;
  for_each_block(pixels.size(), [&](int64_t first, int row_count, int next_count, BlockScratch& scratch) {
    Floats* const block = scratch.vectors.resize(block_length);
    if (row_count < kBlockRows) std::fill_n(block, block_length, Floats{});
    pixels.for_each_run(first, row_count, [&](int row, GridPosition pixel, int length) {
      copy_windows(layer, pixel, length, block + row);
    });
    pixels.for_each_run(first + row_count, next_count, [&](int, GridPosition pixel, int length) {
      layer.input.prefetch_rectangle(pixel.image, pixel.y * stride - side / 2, pixel.x * stride - side / 2,
                                     side, (length - 1) * stride + side, scratch.prefetches);
      for (const FeatureMap* map : {&layer.output, &layer.writers[0].addend}) {
        if (map->data && map->width == layer.output.width)
          map->prefetch_rectangle(pixel.image, pixel.y * factor, pixel.x * factor, factor, length * factor,
                                  scratch.prefetches);
      }
    });
    for (int first_vector = 0; first_vector < vector_count; first_vector += kWidth) {
      Floats products[kBlockRows * kWidth];
      multiply_block<kWidth>(block, row_count, side, side * channel_count,
                             weights + int64_t{first_vector} * depth, products, scratch.prefetches);
      pixels.for_each_run(first, row_count, [&](int row, GridPosition pixel, int length) {
        for (int v = 0; v < kWidth; ++v)
          layer.writers[first_vector + v].write_run(pixel, length, products + row * kWidth + v, kWidth);
      });
    }
  });
}

}  // namespace cpseg::cpu
