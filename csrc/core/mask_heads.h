// CondInst's mask heads: each instance has its own network of three 1x1 layers.
#pragma once

#include "core/tensor.h"

namespace cpseg {

constexpr int kHiddenChannels = 8, kMaxChannels = 16;

struct MaskHeads {
  Tensor features;     // [B,C,h,w] of any floating-point type, with any strides
  Tensor params;       // [N,P] float32; see ParamLayout
  Tensor locations;    // [N,2] float32
  Tensor scales;       // [N] float32
  Tensor image_index;  // [N]
  Tensor weight;       // [N] float32 or None; an instance of weight 0 is skipped
  int stride;

  int64_t count() const { return params.size[0]; }
  int channels() const { return int(features.size[1]); }
  Size size() const { return {int(features.size[2]), int(features.size[3])}; }
  float get_weight(int64_t n) const { return weight ? weight.as<float>()[n] : 1; }
};

// Offsets of each weight matrix [out,in] and bias within a row of `params`. The offset of w1 is 0. b3 is a
// scalar, so the parameter count P is b3 + 1 = 8C + 105.
struct ParamLayout {
  int inputs, w2, w3, b1, b2, b3;

  explicit ParamLayout(int channels)
      : inputs(2 + channels),
        w2(kHiddenChannels * inputs),
        w3(w2 + kHiddenChannels * kHiddenChannels),
        b1(w3 + kHiddenChannels),
        b2(b1 + kHiddenChannels),
        b3(b2 + kHiddenChannels) {}
};

}  // namespace cpseg
