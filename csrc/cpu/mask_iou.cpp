#include "cpu/kernels.h"
#include "cpu/raster/overlap.h"

namespace cpseg::cpu {

void mask_iou(const RLE& a, const RLE& b, const Tensor& crowd, const Tensor& ious) {
  const std::vector<MaskStatistics> rows = compute_mask_statistics(a), columns = compute_mask_statistics(b);
  const int64_t grain = compute_grain(1 << 14, b.count * (8 + b.get_mean_bound_count() / 4));
  parallel_for(a.count, grain, [&](int64_t i) {
    double* out = ious.as<double>() + i * b.count;
    const MaskStatistics row = rows[i];
    for (int64_t j = 0; j < b.count; ++j) {
      const MaskStatistics& column = columns[j];
      const bool boxes_overlap = compute_intersection_area(row.box, column.box) > 0;
      out[j] = boxes_overlap ? compute_iou(compute_intersection_area(row.mask, column.mask), row, column,
                                           crowd && crowd.as<bool>()[j])
                             : 0;
    }
  });
}

}  // namespace cpseg::cpu
