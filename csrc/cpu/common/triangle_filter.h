// The weights of PyTorch's antialiased bilinear interpolation.
#pragma once

#include <vector>

#include "core/base.h"

namespace cpseg::cpu {

// Along one axis, output i is the sum of `weights[i * tap_count + t] * source[starts[i] + t]`.
struct TriangleFilter {
  int tap_count = 1;
  std::vector<int> starts;
  std::vector<float> weights;

  TriangleFilter(int source_size, int output_size) : starts(output_size) {
    const float scale = float(source_size) / output_size, support = maximum(scale, 1.f);
    if (source_size != output_size) tap_count = minimum(int(std::ceil(2 * support)), source_size);
    weights.resize(int64_t{output_size} * tap_count, 1);
    for (int i = 0; i < output_size; ++i) {
      starts[i] = i;
      if (source_size == output_size) continue;
      const double center = float(scale * (i + 0.5));  // rounded as in PyTorch
      starts[i] = minimum(maximum(int(center - support + 0.5), 0), source_size - tap_count);
      float *taps = &weights[int64_t{i} * tap_count], total = 0;
      for (int t = 0; t < tap_count; ++t)
        total += taps[t] = maximum(1 - std::abs(starts[i] + t + 0.5 - center) / support, 0.0);
      for (int t = 0; t < tap_count; ++t) taps[t] /= total;
    }
  }
};

}  // namespace cpseg::cpu
