#include "cuda/raster/dense_rasterizer.cuh"
#include "cuda/raster/pixel_filters.cuh"
#include "cuda/raster/rle_encoder.cuh"

namespace cpseg::cuda {

void fuse_masks(const LaunchContext& context, const Shapes& shapes, const Tensor& labels,
                const Tensor& semantic, Sampling sampling, double min_size, const Tensor& masks) {
  visit_floats(semantic, [&](const auto* maps) {
    rasterize_dense(context, shapes, FusionFilter(maps, semantic, labels, sampling, min_size), masks);
  });
}

void fuse_masks_rle(const LaunchContext& context, const Shapes& shapes, const Tensor& labels,
                    const Tensor& semantic, Sampling sampling, double min_size, Size size,
                    const Tensor& output) {
  visit_floats(semantic, [&](const auto* maps) {
    encode_outlines(context, shapes, FusionFilter(maps, semantic, labels, sampling, min_size), size, output);
  });
}

}  // namespace cpseg::cuda
