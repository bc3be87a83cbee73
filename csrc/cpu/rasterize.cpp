#include "cpu/kernels.h"
#include "cpu/raster/dense_rasterizer.h"
#include "cpu/raster/edge_crossings.h"

namespace cpseg::cpu {

void rasterize(const Polygons& polygons, const Tensor& masks) {
  const Size size{int(masks.size[1]), int(masks.size[2])};
  rasterize_dense<ScanConverter>(masks, [&](int64_t n, ScanConverter& scan_converter, Bounds& bounds) {
    scan_converter.convert(polygons, n, size, bounds);
  });
}

RleBuffers rasterize_rle(const Polygons& polygons, Size size) {
  return build_rle_batch<ScanConverter>(polygons.count, 4,
                                        [&](int64_t n, ScanConverter& scan_converter, Bounds& bounds) {
                                          scan_converter.convert(polygons, n, size, bounds);
                                        });
}

}  // namespace cpseg::cpu
