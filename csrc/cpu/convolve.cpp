#include <cmath>
#include <limits>

#include "cpu/convolution/direct.h"
#include "cpu/convolution/winograd.h"
#include "cpu/inference.h"

namespace cpseg::cpu {
namespace {

constexpr int kMinWinogradChannels = 8;  // with fewer input channels, the transforms cost more than they save

template <int kWidth>
void run_layer(const ConvolutionLayer& layer, const Tensor& output, const Tensor& regions) {
  if (layer.weight.size[2] == 3 && layer.stride == 1 && layer.input.channel_count >= kMinWinogradChannels)
    return winograd::convolve<kWidth>(layer, CellList(output, winograd::kTileSide, regions));
  convolve_directly<kWidth>(layer, CellList(output, layer.writers[0].upscale_factor, regions));
}

}  // namespace

void convolve(const Tensor& input, const Tensor& weight, int stride, const Tensor& mean,
              const Tensor& variance, float epsilon, const Tensor& gain, const Tensor& bias, bool relu,
              const Tensor& addend, int addend_shift, const Tensor& regions, const Tensor& output) {
  const int channel_count = output.size[1], upscale_factor = weight.size[0] == channel_count ? 1 : 2;
  ConvolutionLayer layer{FeatureMap(input), FeatureMap(output), weight, stride, {}, {}};
  const Floats lower_bound = splat<Floats>(relu ? 0 : -std::numeric_limits<float>::infinity());
  for (int phase = 0; phase < upscale_factor * upscale_factor; ++phase) {
    for (int channel = 0; channel < channel_count; channel += kLanes) {
      const int first_filter = phase * channel_count + channel;
      const int lane_count = minimum(kLanes, channel_count - channel);
      float gains[kLanes] = {}, biases[kLanes] = {};
      for (int lane = 0; lane < lane_count; ++lane) {
        const auto read = [&](const Tensor& values) {
          return values.as<float>()[(first_filter + lane) * values.stride[0]];
        };
        gains[lane] = gain ? read(gain) / std::sqrt(read(variance) + epsilon) : 1;
        biases[lane] = (bias ? read(bias) : 0) - (mean ? read(mean) * gains[lane] : 0);
      }
      layer.gains.insert(layer.gains.end(), gains, gains + kLanes);
      layer.writers.push_back({layer.output, FeatureMap(addend), addend_shift, channel, lane_count,
                               load_floats(biases), lower_bound, first_filter, upscale_factor, phase / 2,
                               phase % 2});
    }
  }
  const int vector_count = layer.writers.size();
  if (vector_count % 3 == 0) return run_layer<3>(layer, output, regions);
  if (vector_count % 2 == 0) return run_layer<2>(layer, output, regions);
  run_layer<1>(layer, output, regions);
}

}  // namespace cpseg::cpu
