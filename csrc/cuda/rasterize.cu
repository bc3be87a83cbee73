#include "cuda/raster/dense_rasterizer.cuh"
#include "cuda/raster/pixel_filters.cuh"
#include "cuda/raster/rle_encoder.cuh"

namespace cpseg::cuda {

void rasterize(const LaunchContext& context, const Shapes& shapes, const Tensor& masks) {
  rasterize_dense(context, shapes, IdentityFilter(), masks);
}

void rasterize_rle(const LaunchContext& context, const Shapes& shapes, Size size, const Tensor& output) {
  encode_outlines(context, shapes, IdentityFilter(), size, output);
}

}  // namespace cpseg::cuda
