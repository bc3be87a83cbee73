#include "cpu/common/nms.h"
#include "cpu/kernels.h"
#include "cpu/raster/overlap.h"

namespace cpseg::cpu {

Buffer<int64_t> mask_nms(const RLE& masks, const Tensor& order, const Tensor& labels, double threshold) {
  const std::vector<MaskStatistics> statistics = compute_mask_statistics(masks);
  std::vector<Box> boxes;
  for (const MaskStatistics& mask : statistics)
    boxes.push_back({double(mask.box.x0), double(mask.box.y0), double(mask.box.x1), double(mask.box.y1)});
  // Areas and boxes give an upper bound on the IoU, which rejects most pairs without comparing runs.
  return run_box_filtered_nms(boxes, order, labels, 4, [&](int64_t n, int64_t kept, const Box& intersection) {
    const MaskStatistics &a = statistics[n], &b = statistics[kept];
    const int64_t max_intersection = minimum(int64_t(intersection.area()), minimum(a.area, b.area));
    return compute_iou(max_intersection, a, b) > threshold &&
           compute_iou(compute_intersection_area(a.mask, b.mask), a, b) > threshold;
  });
}

}  // namespace cpseg::cpu
