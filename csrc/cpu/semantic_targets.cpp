#include "cpu/common/plane_groups.h"
#include "cpu/kernels.h"
#include "cpu/raster/edge_crossings.h"

namespace cpseg::cpu {

// One thread per plane writes the spans of its instances, in time proportional to their areas.
void semantic_targets(const Polygons& polygons, const Tensor& labels, const Tensor& image_index,
                      const Tensor& crowd, const Tensor& targets) {
  struct Scratch {
    ScanConverter scan_converter;
    Bounds bounds;
  };
  const Size size{int(targets.size[2]), int(targets.size[3])};
  const PlaneGroups planes(labels, image_index, targets.size[1]);
  parallel_for<Scratch>(planes.group_count(), 2, [&](int64_t group, Scratch& scratch) {
    int8_t* plane = targets.as<int8_t>() + planes.get_plane_index(group) * size.area();
    planes.for_each_row(group, [&](int64_t n) {
      const bool is_crowd = crowd && crowd.as<bool>()[n];
      scratch.bounds.clear();
      scratch.scan_converter.convert(polygons, n, size, scratch.bounds);
      for_each_span(scratch.bounds, size.height, [&, width = size.width](Span span) {
        int8_t* cell = plane + int64_t{span.top} * width + span.column;
        for (int row = span.top; row < span.bottom; ++row, cell += width)
          *cell = !is_crowd || *cell == 1 ? 1 : -1;
      });
    });
  });
}

}  // namespace cpseg::cpu
