// The CPU kernels that build a training batch.
#pragma once

#include <tuple>
#include <vector>

#include "core/tensor.h"
#include "cpu/common/buffer.h"

namespace cpseg::cpu {

// The first four arguments are the fields of valid Polygons; checking them would take time in proportion to
// the dataset. Instance `index[n]` is transformed by `matrices[n]` [N,2,3] and clipped to `boxes[n]` [N,4],
// both float64. Parts that lie outside are removed, and so are instances without a part.
// -> coordinates, part_starts, instance_starts and holes, then each remaining instance's n, and its area
// before clipping.
std::tuple<Buffer<double>, Buffer<int64_t>, Buffer<int64_t>, Buffer<bool>, Buffer<int64_t>, Buffer<double>>
crop_polygons(const Tensor& points, const Tensor& part_starts, const Tensor& instance_starts,
              const Tensor& holes, const Tensor& index, const Tensor& matrices, const Tensor& boxes);

// Writes `samples[b] * scales[b] - shift` to the top left of channels-last `images` [B,C,H,W], and zeros to
// the rest. A sample is [C,h,w] or [1,h,w] of any floating-point type and strides. `scales` is [B,C].
void normalize_samples(const std::vector<Tensor>& samples, const Tensor& scales, const Tensor& shift,
                       const Tensor& images);

// Antialiased bilinear interpolation of float32 `source` [C,H,W], with any strides, to `output` [C,h,w],
// which is then flipped along the selected axes.
void resize_and_flip(const Tensor& source, bool flip_x, bool flip_y, const Tensor& output);

}  // namespace cpseg::cpu
