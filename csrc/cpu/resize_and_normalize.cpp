#include <cmath>
#include <vector>

#include "cpu/common/parallel.h"
#include "cpu/common/simd.h"
#include "cpu/common/triangle_filter.h"
#include "cpu/inference.h"

namespace cpseg::cpu {
namespace {

using FourFloats = float __attribute__((vector_size(16)));

template <class T>
void filter_columns(const Tensor& source, const TriangleFilter& filter, int64_t y, float* __restrict row) {
  const int64_t length = source.size[1] * source.size[2];
  for (int t = 0; t < filter.tap_count; ++t) {
    const T* values = source.as<T>() + (filter.starts[y] + t) * source.stride[0];
    const float weight = filter.weights[y * filter.tap_count + t];
    if (t == 0) {
      for (int64_t i = 0; i < length; ++i) row[i] = weight * values[i];
    } else {
      for (int64_t i = 0; i < length; ++i) row[i] += weight * values[i];
    }
  }
}

// Writes four channels of each pixel. `source` and `destination` are padded by three values.
template <bool kIsGray, class TapCount>
void filter_row(const float* source, const TriangleFilter& filter, TapCount tap_count, int channel_count,
                FourFloats gain, FourFloats bias, float* destination) {
  const float* weights = filter.weights.data();
  for (const int start : filter.starts) {
    FourFloats sum{};
    for (int t = 0; t < tap_count; ++t) {
      sum += *weights++ * (kIsGray ? splat<FourFloats>(source[start + t])
                                   : load<FourFloats>(source + int64_t{start + t} * channel_count));
    }
    store(destination, sum * gain + bias);
    destination += channel_count;
  }
}

struct RowBuffers {
  std::vector<float> source, output;
};

}  // namespace

void resize_and_normalize(const Tensor& source, const Tensor& gain, const Tensor& bias,
                          const Tensor& output) {
  const TriangleFilter vertical(source.size[0], output.size[0]), horizontal(source.size[1], output.size[1]);
  const int channel_count = output.size[2];
  const int64_t source_length = source.size[1] * source.size[2],
                output_length = output.size[1] * channel_count;
  FourFloats gains{}, biases{};
  for (int channel = 0; channel < channel_count; ++channel) {
    gains[channel] = gain.as<float>()[channel];
    biases[channel] = bias.as<float>()[channel];
  }
  const int64_t grain = compute_grain(1 << 15, output_length + source_length * vertical.tap_count);
  parallel_for<RowBuffers>(output.size[0], grain, [&](int64_t y, RowBuffers& rows) {
    rows.source.resize(source_length + 3);
    rows.output.resize(output_length + 3);
    const auto filter = source.dtype == DType::kFloat32 ? filter_columns<float> : filter_columns<uint8_t>;
    filter(source, vertical, y, rows.source.data());
    const auto filter_with = [&](auto tap_count) {
      using TapCount = decltype(tap_count);
      const auto filter = source.size[2] == 1 ? filter_row<true, TapCount> : filter_row<false, TapCount>;
      filter(rows.source.data(), horizontal, tap_count, channel_count, gains, biases, rows.output.data());
    };
    horizontal.tap_count == 2 ? filter_with(std::integral_constant<int, 2>())
                              : filter_with(horizontal.tap_count);
    memcpy(output.as<float>() + y * output_length, rows.output.data(), output_length * sizeof(float));
  });
}

}  // namespace cpseg::cpu
