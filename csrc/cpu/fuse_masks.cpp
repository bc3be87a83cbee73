#include "cpu/geometry/polygon_properties.h"
#include "cpu/kernels.h"
#include "cpu/raster/dense_rasterizer.h"
#include "cpu/raster/edge_crossings.h"
#include "cpu/raster/sampling.h"

namespace cpseg::cpu {
namespace {

struct Scratch {
  ScanConverter scan_converter;
  MapSampler sampler;
  Bounds outline, foreground;
};

// Appends the parts of `foreground` within the runs of `outline`, and a sentinel to `foreground`. Adjacent
// columns are alike, so these loops are predictable and beat a branch-free merge.
void intersect_runs(RleMask outline, Bounds& foreground, Bounds& bounds) {
  int64_t* out = bounds.reserve_additional(outline.size() + foreground.size());
  foreground.push_back(INT64_MAX);
  const int64_t* foreground_bounds = foreground.begin();
  int64_t i = 0;
  for (const int64_t* run = outline.begin; run < outline.end; run += 2) {
    const int64_t start = run[0], end = run[1];
    while (foreground_bounds[i] <= start) ++i;
    *out = start;
    out += i & 1;
    for (; foreground_bounds[i] < end; ++i) *out++ = foreground_bounds[i];
    *out = end;
    out += i & 1;
  }
  bounds.set_end(out);
}

struct MaskFuser {
  const Polygons& polygons;
  const Tensor &labels, &semantic;
  Sampling sampling;
  double min_size;
  Size size;

  void operator()(int64_t n, Scratch& scratch, Bounds& bounds) const {
    if (!should_fuse(compute_bounding_box(polygons, n), min_size))
      return scratch.scan_converter.convert(polygons, n, size, bounds);
    scratch.outline.clear();
    scratch.scan_converter.convert(polygons, n, size, scratch.outline);
    scratch.foreground.clear();
    scratch.sampler.threshold_map(semantic, labels.as<int64_t>()[n], sampling,
                                  compute_bounding_box(scratch.outline, size.height), size.height,
                                  scratch.foreground);
    intersect_runs(scratch.outline, scratch.foreground, bounds);
  }
};

}  // namespace

void fuse_masks(const Polygons& polygons, const Tensor& labels, const Tensor& semantic, Sampling sampling,
                double min_size, const Tensor& masks) {
  const Size size{int(masks.size[1]), int(masks.size[2])};
  rasterize_dense<Scratch>(masks, MaskFuser{polygons, labels, semantic, sampling, min_size, size});
}

RleBuffers fuse_masks_rle(const Polygons& polygons, const Tensor& labels, const Tensor& semantic,
                          Sampling sampling, double min_size, Size size) {
  return build_rle_batch<Scratch>(polygons.count, 2,
                                  MaskFuser{polygons, labels, semantic, sampling, min_size, size});
}

}  // namespace cpseg::cpu
