#include "cpu/common/nms.h"
#include "cpu/kernels.h"

namespace cpseg::cpu {

Buffer<int64_t> box_nms(const Tensor& corners, const Tensor& order, const Tensor& labels, double threshold) {
  std::vector<Box> boxes;
  for (const float *row = corners.as<float>(), *end = row + 4 * corners.size[0]; row < end; row += 4)
    boxes.push_back({row[0], row[1], row[2], row[3]});
  // Computed in float32 to match torchvision's NMS, which exported models use.
  const auto compute_area = [](const Box& box) {
    return (float(box.x1) - float(box.x0)) * (float(box.y1) - float(box.y0));
  };
  return run_box_filtered_nms(
      boxes, order, labels, 256, [&](int64_t n, int64_t kept, const Box& intersection) {
        return compute_area(intersection) /
                   (compute_area(boxes[kept]) + compute_area(boxes[n]) - compute_area(intersection)) >
               threshold;
      });
}

}  // namespace cpseg::cpu
