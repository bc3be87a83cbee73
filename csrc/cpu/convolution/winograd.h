// 3x3 convolution of stride 1 by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), with a quarter of the
// multiplications. The interpolation points are 0, +-kA, +-kB and infinity. They have a lower rounding error
// than the usual +-1 and +-2.
#pragma once

#include "cpu/common/parallel.h"
#include "cpu/convolution/layer.h"

namespace cpseg::cpu::winograd {

constexpr int kTileSide = 4, kWindowSide = 6, kPointCount = kWindowSide * kWindowSide;
constexpr float kA = 0.70710678f, kB = 1.41421356f;  // their squares are 0.5 and 2

// The one-dimensional transforms write their results `stride` vectors apart.
CPSEG_INLINE void transform_weights(const Floats (&g)[3], Floats* result, int64_t stride) {
  const Floats even_a = multiply_add(0.5f, g[2], g[0]), even_b = multiply_add(2.f, g[2], g[0]);
  result[0] = g[0];
  result[stride] = multiply_add(kA, g[1], even_a) * (-2.f / 3);
  result[2 * stride] = multiply_add(-kA, g[1], even_a) * (-2.f / 3);
  result[3 * stride] = multiply_add(kB, g[1], even_b) * (1.f / 6);
  result[4 * stride] = multiply_add(-kB, g[1], even_b) * (1.f / 6);
  result[5 * stride] = g[2];
}

CPSEG_INLINE void transform_inputs(const Floats (&d)[kWindowSide], Floats* result, int64_t stride) {
  const Floats even_a = multiply_add(-2.f, d[2], d[4]), odd_a = multiply_add(-2.f, d[1], d[3]);
  const Floats even_b = multiply_add(-0.5f, d[2], d[4]), odd_b = multiply_add(-0.5f, d[1], d[3]);
  result[0] = multiply_add(-2.5f, d[2], d[0] + d[4]);
  result[stride] = multiply_add(kA, odd_a, even_a);
  result[2 * stride] = multiply_add(-kA, odd_a, even_a);
  result[3 * stride] = multiply_add(kB, odd_b, even_b);
  result[4 * stride] = multiply_add(-kB, odd_b, even_b);
  result[5 * stride] = multiply_add(-2.5f, d[3], d[1] + d[5]);
}

CPSEG_INLINE void transform_products(const Floats* m, Floats* result, int64_t stride) {
  const Floats even_a = m[1] + m[2], odd_a = (m[1] - m[2]) * kA;
  const Floats even_b = m[3] + m[4], odd_b = (m[3] - m[4]) * kB;
  result[0] = m[0] + even_a + even_b;
  result[stride] = odd_a + odd_b;
  result[2 * stride] = multiply_add(0.5f, even_a, even_b + even_b);
  result[3 * stride] = multiply_add(0.5f, odd_a, multiply_add(2.f, odd_b, m[5]));
}

// Transforms the window whose values are `load_pixel(y, x)`. Writes its points `stride` vectors apart.
template <class LoadPixel>
CPSEG_INLINE __attribute__((flatten)) void transform_window(LoadPixel load_pixel, Floats* points,
                                                            int64_t stride) {
  Floats transposed[kWindowSide][kWindowSide];
  CPSEG_UNROLLED_FOR (y, kWindowSide) {
    Floats row[kWindowSide];
    CPSEG_UNROLLED_FOR (x, kWindowSide) row[x] = load_pixel(y, x);
    transform_inputs(row, &transposed[0][0] + y, kWindowSide);
  }
  CPSEG_UNROLLED_FOR (x, kWindowSide)
    transform_inputs(transposed[x], points + x * kWindowSide * stride, stride);
}

// Writes one row of each point's block. The blocks are `stride` vectors apart.
inline void transform_tile_inputs(const FeatureMap input, GridPosition tile, Floats* row, int64_t stride) {
  const int top = tile.y * kTileSide - 1, left = tile.x * kTileSide - 1;
  const bool is_interior =
      top >= 0 && left >= 0 && top + kWindowSide <= input.height && left + kWindowSide <= input.width;
  const int64_t pixel_stride = input.channel_count, row_stride = pixel_stride * input.width;
  for (int channel = 0; channel < input.channel_count; channel += kLanes, row += kBlockRows) {
    const int lane_count = minimum(kLanes, input.channel_count - channel);
    if (is_interior && lane_count == kLanes) {
      const float* corner = input.get_pixel(tile.image, top, left) + channel;
      transform_window([=](int y, int x) { return load_floats(corner + y * row_stride + x * pixel_stride); },
                       row, stride);
      continue;
    }
    const auto load_padded = [&](int y, int x) {
      if (top + y < 0 || top + y >= input.height || left + x < 0 || left + x >= input.width) return Floats{};
      return load_floats(input.get_pixel(tile.image, top + y, left + x) + channel, lane_count);
    };
    transform_window(load_padded, row, stride);
  }
}

// Writes the pixels of `tile` from its `products`, which are `stride` vectors apart.
__attribute__((noinline)) inline void write_tile(const OutputWriter& writer, GridPosition tile,
                                                 const Floats* products, int64_t stride) {
  Floats rows[kTileSide][kWindowSide];
  CPSEG_UNROLLED_FOR (x, kWindowSide) {
    Floats column[kWindowSide];
    CPSEG_UNROLLED_FOR (y, kWindowSide) column[y] = products[(x * kWindowSide + y) * stride];
    transform_products(column, &rows[0][0] + x, kWindowSide);
  }
  const int top = tile.y * kTileSide, left = tile.x * kTileSide;
  const int count = minimum(kTileSide, writer.output.width - left);
  CPSEG_UNROLLED_FOR (y, kTileSide) {
    if (top + y >= writer.output.height) break;
    Floats values[kTileSide];
    transform_products(rows[y], values, 1);
    const GridPosition start{tile.image, top + y, left};
    // The constant count lets `values` stay in registers.
    count == kTileSide ? writer.write_run(start, kTileSide, values, 1)
                       : writer.write_run(start, count, values, 1);
  }
}

// Writes `weights` [group][point][input channel][kWidth].
template <int kWidth>
void pack_weights(const ConvolutionLayer& layer, Floats* weights) {
  const int channel_count = layer.input.channel_count;
  const int64_t stride = int64_t{channel_count} * kWidth;
  parallel_for(layer.writers.size() * channel_count, 8 * kWidth, [&](int64_t index) {
    const int group = index / stride, vector = group * kWidth + index % kWidth,
              channel = index % stride / kWidth;
    Floats transposed[kWindowSide][3];
    for (int y = 0; y < 3; ++y) {
      Floats row[3];
      for (int x = 0; x < 3; ++x) row[x] = layer.load_weights(vector, channel, y, x);
      transform_weights(row, &transposed[0][0] + y, 3);
    }
    Floats* points = weights + group * kPointCount * stride + index % stride;
    for (int x = 0; x < kWindowSide; ++x)
      transform_weights(transposed[x], points + x * kWindowSide * stride, stride);
  });
}

// Computes kWidth vectors of output channels at a time.
template <int kWidth>
void convolve(const ConvolutionLayer& layer, const CellList& tiles) {
  const int channel_count = layer.input.channel_count, vector_count = layer.writers.size();
  VectorBuffer weight_buffer;
  Floats* const weights = weight_buffer.resize(int64_t{vector_count} * kPointCount * channel_count);
  pack_weights<kWidth>(layer, weights);

  // With odd strides, the 36 points of a tile map to different cache sets.
  const int input_stride = count_vectors(channel_count) * kBlockRows + 1;
  constexpr int kProductStride = kWidth * kBlockRows + 1;
  for_each_block(tiles.size(), [&](int64_t first, int row_count, int next_count, BlockScratch& scratch) {
    Floats* const inputs = scratch.vectors.resize(kPointCount * (input_stride + kProductStride));
    Floats* const products = inputs + kPointCount * input_stride;
    if (row_count < kBlockRows) std::fill(inputs, products, Floats{});
    GridPosition positions[kBlockRows];
    tiles.for_each_run(first, row_count, [&](int row, GridPosition run, int length) {
      for (int i = 0; i < length; ++i) positions[row + i] = {run.image, run.y, run.x + i};
      layer.output.prefetch_rectangle(run.image, run.y * kTileSide, run.x * kTileSide, kTileSide,
                                      length * kTileSide, scratch.prefetches);
    });
    tiles.for_each_run(first + row_count, next_count, [&](int, GridPosition run, int length) {
      layer.input.prefetch_rectangle(run.image, run.y * kTileSide - 1, run.x * kTileSide - 1, kWindowSide,
                                     length * kTileSide + 2, scratch.prefetches);
    });
    for (int row = 0; row < row_count; ++row)
      transform_tile_inputs(layer.input, positions[row], inputs + row, input_stride);

    const Floats* point_weights = weights;
    for (int first_vector = 0; first_vector < vector_count; first_vector += kWidth) {
      for (int point = 0; point < kPointCount; ++point, point_weights += channel_count * kWidth) {
        multiply_block<kWidth>(inputs + point * input_stride, row_count, 1, channel_count, point_weights,
                               products + point * kProductStride, scratch.prefetches);
      }
      for (int row = 0; row < row_count; ++row) {
        for (int v = 0; v < kWidth; ++v)
          write_tile(layer.writers[first_vector + v], positions[row], products + row * kWidth + v,
                     kProductStride);
      }
    }
  });
}

}  // namespace cpseg::cpu::winograd
