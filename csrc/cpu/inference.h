// CPU only: the layers and the input conversion of inference. Images are float32 [B,C,H,W] in channels-last
// format.
#pragma once

#include "core/tensor.h"

namespace cpseg::cpu {

// Writes `relu(batch_norm(convolution(input))) + addend` to `output`.
// - `weight` [K,C,k,k] has any strides, k is 1 or 3, and the zero padding is k / 2.
// - `mean`, `variance` and `gain` [K] are the batch norm's, or all None. `bias` [K] is added after them.
// - `addend` may be None. It is upsampled by `1 << addend_shift`, with nearest neighbors.
// - If k is 1 and `output` has K / 4 channels, the filters are ordered as [2,2,K/4] and compute blocks of 2x2
//   pixels. `output` may omit the last row and column of pixels.
// - `regions` is None, or int64 [N,5] as (image, x0, y0, x1, y1). Pixels of `output` outside all of these
//   half-open boxes may be left unchanged. The input must be finite up to 4 pixels around them.
void convolve(const Tensor& input, const Tensor& weight, int stride, const Tensor& mean,
              const Tensor& variance, float epsilon, const Tensor& gain, const Tensor& bias, bool relu,
              const Tensor& addend, int addend_shift, const Tensor& regions, const Tensor& output);

// Writes `resize(source) * gain + bias` to float32 `output` [h,w,C], where `resize` is PyTorch's antialiased
// bilinear interpolation. `source` is float32 or uint8 [H,W,C] or [H,W,1], and each of its rows is
// contiguous. `gain` and `bias` have shape [C], and C is at most 4.
void resize_and_normalize(const Tensor& source, const Tensor& gain, const Tensor& bias, const Tensor& output);

}  // namespace cpseg::cpu
