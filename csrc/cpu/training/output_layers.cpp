// The two linear layers that run on the positive locations, with the gather and the lengths' activation.
#include <algorithm>
#include <vector>

#include "cpu/common/simd_math.h"
#include "cpu/training/matmul.h"
#include "cpu/training/model_losses.h"

namespace cpseg::cpu {
namespace {

constexpr float kMaxLengthExponent = 10;  // MAX_LENGTH_EXPONENT
constexpr int kBlockRows = 8 * kTileRows;

// A zero-initialized matrix whose rows are padded to whole vectors.
struct Matrix {
  int stride;
  std::vector<float> values;

  Matrix(int64_t rows, int columns) : stride(round_up_to_lanes(columns)), values(rows * stride) {}
  float* operator[](int64_t row) { return values.data() + row * stride; }
};

// Both layers as one matrix [K1+K2,D], which is zero where a layer does not read a feature.
struct MergedLayers {
  const OutputLayers& layers;
  int length_count, output_count, width, feature_count;

  explicit MergedLayers(const OutputLayers& layers)
      : layers(layers),
        length_count(layers.length_bias.size[0]),
        output_count(length_count + layers.linear_bias.size[0]),
        width(layers.length_weight.size[1]),
        feature_count(layers.features.size[2]) {}

  // Calls `body(output, feature, weight)` with a reference to each element of the layers' weights or
  // gradients.
  template <class Parameters, class Body>
  void for_each_weight(const Parameters& parameters, Body body) const {
    for (int output = 0; output < output_count; ++output) {
      const bool is_length = output < length_count;
      float* row = is_length
                       ? parameters.length_weight.template as<float>() + output * width
                       : parameters.linear_weight.template as<float>() + (output - length_count) * width;
      for (int i = 0; i < width; ++i) body(output, is_length ? i : feature_count - width + i, row[i]);
    }
  }

  bool is_valid(int64_t row) const { return layers.valid.as<bool>()[row]; }
  int64_t get_location(int64_t row) const {
    return is_valid(row) ? layers.location_index.as<int64_t>()[row] : 0;
  }
  int64_t get_level(int64_t row) const {
    return layers.location_levels.as<int64_t>()[get_location(row) % layers.features.size[1]];
  }

  // Padding rows are zero.
  void gather_features(int64_t first_row, int count, Matrix& block) const {
    visit_floats(layers.features, [&](const auto* features) {
      for (int i = 0; i < count; ++i) {
        const auto* source = features + get_location(first_row + i) * feature_count;
        for_each_vector(feature_count, [&](int c, auto lanes) {
          store(block[i] + c, is_valid(first_row + i) ? load_floats(source + c, lanes) : Floats{});
        });
      }
    });
  }
};

CPSEG_INLINE Floats compute_lengths(Floats exponent, float stride) {
  return exp_lanes(minimum(splat<Floats>(kMaxLengthExponent), exponent)) * (2 * stride);
}

}  // namespace

void output_layers(const OutputLayers& layers, const Tensor& predictions, const Tensor& raw_lengths,
                   const Tensor& row_strides) {
  const MergedLayers merged(layers);
  const int length_count = merged.length_count, output_count = merged.output_count;
  Matrix weights(merged.feature_count, output_count), features(kBlockRows, merged.feature_count);
  Matrix outputs(kBlockRows, output_count);
  merged.for_each_weight(layers,
                         [&](int output, int feature, float weight) { weights[feature][output] = weight; });
  for (int64_t first = 0; first < layers.valid.size[0]; first += kBlockRows) {
    const int count = minimum<int64_t>(kBlockRows, layers.valid.size[0] - first);
    merged.gather_features(first, count, features);
    Matmul{features[0], features.stride, 1,     weights[0],           weights.stride,
           outputs[0],  outputs.stride,  count, merged.feature_count, outputs.stride}
        .run();
    for (int i = 0; i < count; ++i) {
      const int64_t row = first + i, level = merged.get_level(row);
      const float stride = row_strides.as<float>()[row] = layers.level_strides.as<float>()[level];
      float* prediction = predictions.as<float>() + row * output_count;
      for_each_vector(length_count, [&](int k, auto lanes) {
        const Floats raw =
            load_floats(outputs[i] + k, lanes) + load_floats(layers.length_bias.as<float>() + k, lanes);
        store_floats(raw_lengths.as<float>() + row * length_count + k, raw, lanes);
        store_floats(prediction + k, compute_lengths(raw * layers.level_scales.as<float>()[level], stride),
                     lanes);
      });
      for (int k = length_count; k < output_count; ++k)
        prediction[k] = outputs[i][k] + layers.linear_bias.as<float>()[k - length_count];
    }
  }
}

void output_layers_backward(const Tensor& grad, const OutputLayers& layers, const Tensor& raw_lengths,
                            const Tensor& row_strides, const OutputLayerGradients& gradients) {
  const MergedLayers merged(layers);
  const int length_count = merged.length_count, output_count = merged.output_count;
  const int feature_count = merged.feature_count;
  Matrix weights(output_count, feature_count), grad_weights(output_count, feature_count),
      grad_bias(1, output_count);
  Matrix features(kBlockRows, feature_count), grad_outputs(kBlockRows, output_count);
  merged.for_each_weight(layers,
                         [&](int output, int feature, float weight) { weights[output][feature] = weight; });
  std::vector<double> grad_scales(layers.level_scales.size[0]);
  visit_floats(gradients.features, [&](auto* data) {
    std::fill_n(data, layers.features.size[0] * layers.features.size[1] * feature_count,
                std::decay_t<decltype(*data)>{});
  });

  for (int64_t first = 0; first < layers.valid.size[0]; first += kBlockRows) {
    const int count = minimum<int64_t>(kBlockRows, layers.valid.size[0] - first);
    for (int i = 0; i < count; ++i) {
      const int64_t row = first + i, level = merged.get_level(row);
      std::fill_n(grad_outputs[i], output_count, 0.f);
      if (!merged.is_valid(row)) continue;
      std::copy_n(grad.as<float>() + row * output_count, output_count, grad_outputs[i]);
      const float scale = layers.level_scales.as<float>()[level];
      for_each_vector(length_count, [&](int k, auto lanes) {
        const Floats raw = load_floats(raw_lengths.as<float>() + row * length_count + k, lanes);
        const Floats lengths = compute_lengths(raw * scale, row_strides.as<float>()[row]);
        const Floats grad_exponent = select_or_zero(raw * scale <= kMaxLengthExponent,
                                                    load_floats(grad_outputs[i] + k, lanes) * lengths);
        store_floats(grad_outputs[i] + k, grad_exponent * scale, lanes);
        grad_scales[level] += sum_lanes(grad_exponent * raw);
      });
      for (int k = 0; k < output_count; ++k) grad_bias[0][k] += grad_outputs[i][k];
    }
    merged.gather_features(first, count, features);
    const int stride = features.stride;
    Matmul{grad_outputs[0],
           1,
           grad_outputs.stride,
           features[0],
           stride,
           grad_weights[0],
           stride,
           output_count,
           count,
           stride,
           true}
        .run();
    Matmul{grad_outputs[0], grad_outputs.stride, 1,     weights[0], stride, features[0], stride,
           count,           output_count,        stride}
        .run();
    visit_floats(gradients.features, [&](auto* data) {
      for (int i = 0; i < count; ++i) {
        if (!merged.is_valid(first + i)) continue;
        auto* destination = data + merged.get_location(first + i) * feature_count;  // valid rows are distinct
        for_each_vector(feature_count, [&](int c, auto lanes) {
          store_floats(destination + c, load_floats(features[i] + c), lanes);
        });
      }
    });
  }
  merged.for_each_weight(
      gradients, [&](int output, int feature, float& value) { value = grad_weights[output][feature]; });
  std::copy_n(grad_bias[0], length_count, gradients.length_bias.as<float>());
  std::copy(grad_bias[0] + length_count, grad_bias[0] + output_count, gradients.linear_bias.as<float>());
  std::copy(grad_scales.begin(), grad_scales.end(), gradients.level_scales.as<float>());
}

}  // namespace cpseg::cpu
