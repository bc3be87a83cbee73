#include "cpu/common/simd.h"
#include "cpu/kernels.h"
#include "cpu/raster/dense_rasterizer.h"
#include "cpu/raster/sampling.h"

namespace cpseg::cpu {
namespace {

struct Scratch {
  MapSampler sampler;
  Buffer<float> coefficients, logits;
};

struct PrototypeDecoder {
  static constexpr int kBlockRows = 4;  // independent sums, which hide the latency of an addition

  const Tensor &prototypes, &coefficients, &boxes;
  Sampling sampling;
  Size size;

  void operator()(int64_t n, Scratch& scratch, Bounds& bounds) const {
    const PixelBox window = load_window(boxes, n, size);
    if (window.empty()) return;
    float* weights = scratch.coefficients.resize(prototypes.size[0]);
    for (int64_t c = 0; c < prototypes.size[0]; ++c)
      weights[c] = load_as_double(coefficients, n * coefficients.stride[0] + c * coefficients.stride[1]);

    const Size map_size{int(prototypes.size[1]), int(prototypes.size[2])};
    PixelBox cells = find_cells(window, sampling, map_size);
    cells.x0 -= cells.x0 % kLanes;  // in aligned rows, no load then straddles two cache lines
    const int64_t pitch = ceil_div(cells.x1 - cells.x0, kLanes) * kLanes;
    float* logits = align_pointer(scratch.logits.resize(pitch * (cells.y1 - cells.y0 + kBlockRows)));
    compute_logits(weights, cells, logits, pitch);
    scratch.sampler.threshold_tile({logits, pitch, cells.y0, cells.x0, map_size}, sampling, window,
                                   size.height, bounds);
  }

  // Adds the channels in order and rounds each product, as every backend does. The last block repeats the
  // last row.
  void compute_logits(const float* weights, PixelBox cells, float* logits, int64_t pitch) const {
    const int64_t channel_count = prototypes.size[0], channel_stride = prototypes.stride[0];
    for (int y = cells.y0; y < cells.y1; y += kBlockRows, logits += kBlockRows * pitch) {
      int64_t row_offsets[kBlockRows];
      CPSEG_UNROLLED_FOR (i, kBlockRows) row_offsets[i] = minimum(y + i, cells.y1 - 1) * prototypes.stride[1];
      for_each_vector(cells.x1 - cells.x0, [&](int x, auto lanes) {
        Floats sums[kBlockRows] = {};
        for (int64_t c = 0; c < channel_count; ++c) {
          const float* channel = prototypes.as<float>() + c * channel_stride + cells.x0 + x;
          CPSEG_UNROLLED_FOR (i, kBlockRows)
            sums[i] += weights[c] * load_floats(channel + row_offsets[i], lanes);
        }
        CPSEG_UNROLLED_FOR (i, kBlockRows) store(logits + i * pitch + x, sums[i]);
      });
    }
  }
};

}  // namespace

RleBuffers prototypes_to_rle(const Tensor& prototypes, const Tensor& coefficients, const Tensor& boxes,
                             Sampling sampling, Size size) {
  return build_rle_batch<Scratch>(boxes.size[0], 2,
                                  PrototypeDecoder{prototypes, coefficients, boxes, sampling, size});
}

void prototypes_to_masks(const Tensor& prototypes, const Tensor& coefficients, const Tensor& boxes,
                         Sampling sampling, const Tensor& masks) {
  const Size size{int(masks.size[1]), int(masks.size[2])};
  rasterize_dense<Scratch>(masks, PrototypeDecoder{prototypes, coefficients, boxes, sampling, size});
}

}  // namespace cpseg::cpu
