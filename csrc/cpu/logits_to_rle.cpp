#include "cpu/kernels.h"
#include "cpu/raster/dense_rasterizer.h"
#include "cpu/raster/sampling.h"

namespace cpseg::cpu {
namespace {

struct LogitDecoder {
  const Tensor &logits, &boxes;
  Sampling sampling;
  Size size;

  void operator()(int64_t n, MapSampler& sampler, Bounds& bounds) const {
    const PixelBox window = boxes ? load_window(boxes, n, size) : PixelBox{0, 0, size.width, size.height};
    sampler.threshold_map(logits, n, sampling, window, size.height, bounds);
  }
};

}  // namespace

RleBuffers logits_to_rle(const Tensor& logits, const Tensor& boxes, Sampling sampling, Size size) {
  const int64_t grain = compute_grain(1 << 16, size.area() + logits.size[1] * logits.size[2]);
  return build_rle_batch<MapSampler>(logits.size[0], grain, LogitDecoder{logits, boxes, sampling, size});
}

void logits_to_masks(const Tensor& logits, const Tensor& boxes, Sampling sampling, const Tensor& masks) {
  const Size size{int(masks.size[1]), int(masks.size[2])};
  rasterize_dense<MapSampler>(masks, LogitDecoder{logits, boxes, sampling, size});
}

}  // namespace cpseg::cpu
