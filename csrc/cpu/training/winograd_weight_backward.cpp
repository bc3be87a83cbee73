// The weight gradient of the convolution of cpu/convolution/winograd.h. With that file's transforms,
//
//   output = A^T [(G weight G^T) * (B^T input B)] A, so
//   grad_weight = G^T [sum over the tiles of (A grad A^T) * (B^T input B)] G.
#include "cpu/convolution/winograd.h"
#include "cpu/training/kernels.h"
#include "cpu/training/matmul.h"

namespace cpseg::cpu {
namespace {

using namespace winograd;

// Multiplies by A.
CPSEG_INLINE void transform_gradients(const Floats (&y)[kTileSide], Floats* result, int64_t stride) {
  const Floats even_a = multiply_add(0.5f, y[2], y[0]), odd_a = multiply_add(0.5f, y[3], y[1]);
  const Floats even_b = multiply_add(2.f, y[2], y[0]), odd_b = multiply_add(2.f, y[3], y[1]);
  result[0] = y[0];
  result[stride] = multiply_add(kA, odd_a, even_a);
  result[2 * stride] = multiply_add(-kA, odd_a, even_a);
  result[3 * stride] = multiply_add(kB, odd_b, even_b);
  result[4 * stride] = multiply_add(-kB, odd_b, even_b);
  result[5 * stride] = y[3];
}

// Multiplies `u`, whose values are `stride` vectors apart, by G^T.
CPSEG_INLINE void transform_sums(const Floats* u, int64_t stride, Floats (&result)[3]) {
  const Floats even_a = (u[stride] + u[2 * stride]) * (-2.f / 3), odd_a = u[stride] - u[2 * stride];
  const Floats even_b = (u[3 * stride] + u[4 * stride]) * (1.f / 6), odd_b = u[3 * stride] - u[4 * stride];
  result[0] = u[0] + even_a + even_b;
  result[1] = multiply_add(-2 * kA / 3, odd_a, odd_b * (kB / 6));
  result[2] = multiply_add(0.5f, even_a, multiply_add(2.f, even_b, u[5 * stride]));
}

// Writes the channels of `tile` to `row` of each point's matrix. The matrices are `stride` vectors apart.
void transform_tile_gradients(const FeatureMap grad, GridPosition tile, Floats* row, int64_t stride) {
  const int top = tile.y * kTileSide, left = tile.x * kTileSide;
  for_each_vector(grad.channel_count, [&](int channel, auto lanes) {
    Floats transposed[kWindowSide][kTileSide];
    CPSEG_UNROLLED_FOR (y, kTileSide) {
      Floats values[kTileSide];
      CPSEG_UNROLLED_FOR (x, kTileSide) {
        const bool is_inside = top + y < grad.height && left + x < grad.width;
        values[x] = is_inside ? load_floats(grad.get_pixel(tile.image, top + y, left + x) + channel, lanes)
                              : Floats{};
      }
      transform_gradients(values, &transposed[0][0] + y, kTileSide);
    }
    CPSEG_UNROLLED_FOR (x, kWindowSide)
      transform_gradients(transposed[x], row + channel / kLanes + x * kWindowSide * stride, stride);
  });
}

// Writes one output channel's [3,3,channel_count] from its `sums` of each point, `stride` vectors apart.
void write_weight_gradients(const Floats* sums, int64_t stride, int channel_count, float* result) {
  for_each_vector(channel_count, [&](int channel, auto lanes) {
    Floats columns[kWindowSide][3], taps[3];
    CPSEG_UNROLLED_FOR (x, kWindowSide)
      transform_sums(sums + channel / kLanes + x * kWindowSide * stride, stride, columns[x]);
    CPSEG_UNROLLED_FOR (y, 3) {
      transform_sums(&columns[0][0] + y, 3, taps);
      CPSEG_UNROLLED_FOR (x, 3) store_floats(result + (3 * y + x) * channel_count + channel, taps[x], lanes);
    }
  });
}

float* as_floats(Floats* vectors) { return reinterpret_cast<float*>(vectors); }

}  // namespace

void winograd_weight_backward(const Tensor& grad, const Tensor& x, const Tensor& grad_weight) {
  const FeatureMap input(x), gradient(grad);
  const int input_vectors = count_vectors(input.channel_count),
            output_vectors = count_vectors(gradient.channel_count);
  const CellList tiles(grad, kTileSide, Tensor{});
  const int64_t tile_count = tiles.size();
  const int64_t row_size = 9 * input.channel_count, weight_size = gradient.channel_count * row_size;
  // With odd strides, the 36 points of a tile map to different cache sets.
  const int input_stride = input_vectors * kBlockRows + 1, gradient_stride = output_vectors * kBlockRows + 1;
  const int sum_stride = gradient.channel_count * input_vectors | 1;

  // Each part sums a fixed range of tiles, so the result does not depend on the threads' timing.
  const int64_t part_count = minimum<int64_t>(thread_count, ceil_div<int64_t>(tile_count, kBlockRows));
  Buffer<float> partial_sums((part_count - 1) * weight_size);
  parallel_for<VectorBuffer>(part_count, 1, [&](int64_t part, VectorBuffer& buffer) {
    Floats* const inputs = buffer.resize(kPointCount * (input_stride + gradient_stride + sum_stride));
    Floats* const gradients = inputs + kPointCount * input_stride;
    Floats* const sums = gradients + kPointCount * gradient_stride;
    const int64_t begin = tile_count * part / part_count, end = tile_count * (part + 1) / part_count;
    for (int64_t first = begin; first < end; first += kBlockRows) {
      const int count = minimum<int64_t>(kBlockRows, end - first);
      tiles.for_each_run(first, count, [&](int first_row, GridPosition tile, int length) {
        for (int row = first_row; row < first_row + length; ++row, ++tile.x) {
          transform_tile_inputs(input, tile, inputs + row, input_stride);
          transform_tile_gradients(gradient, tile, gradients + row * output_vectors, gradient_stride);
        }
      });
      for (int point = 0; point < kPointCount; ++point) {
        Matmul product{as_floats(gradients + point * gradient_stride),
                       1,
                       output_vectors * kLanes,
                       as_floats(inputs + point * input_stride),
                       kLanes,
                       as_floats(sums + point * sum_stride),
                       input_vectors * kLanes,
                       gradient.channel_count,
                       count,
                       input_vectors * kLanes,
                       first > begin};
        product.b_vector_stride = kBlockRows * kLanes;
        product.run();
      }
    }
    float* result = part ? &partial_sums[(part - 1) * weight_size] : grad_weight.as<float>();
    for (int output = 0; output < gradient.channel_count; ++output)
      write_weight_gradients(sums + output * input_vectors, sum_stride, input.channel_count,
                             result + output * row_size);
  });
  for (int64_t part = 1; part < part_count; ++part) {
    for (int64_t i = 0; i < weight_size; ++i)
      grad_weight.as<float>()[i] += partial_sums[(part - 1) * weight_size + i];
  }
}

}  // namespace cpseg::cpu
