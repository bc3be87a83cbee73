#include "cpu/geometry/soft_outline.h"
#include "cpu/kernels.h"

namespace cpseg::cpu {

void soft_rasterize(const Tensor& contours, const Tensor& boxes, float softness, const Tensor& masks) {
  const Size size{int(masks.size[1]), int(masks.size[2])};
  parallel_for<SoftOutline>(
      masks.size[0], compute_contour_grain(contours, size), [&](int64_t n, SoftOutline& outline) {
        float* mask = masks.as<float>() + n * size.area();
        if (outline.load_contour(contours, boxes, n, size, softness)) {
          outline.forward([&](int64_t cell, auto lanes, Floats p) { store_floats(mask + cell, p, lanes); });
        } else {
          std::fill_n(mask, size.area(), 0.0f);
        }
      });
}

void soft_rasterize_backward(const Tensor& grad, const Tensor& contours, const Tensor& boxes, float softness,
                             const Tensor& grad_contours) {
  const Size size{int(grad.size[1]), int(grad.size[2])};
  parallel_for<SoftOutline>(
      grad.size[0], compute_contour_grain(contours, size), [&](int64_t n, SoftOutline& outline) {
        if (!outline.load_contour(contours, boxes, n, size, softness)) return;
        const float* grad_mask = grad.as<float>() + n * size.area();
        outline.backward(
            [&](int64_t cell, auto lanes, Floats) { return load_floats(grad_mask + cell, lanes); },
            grad_contours.as<float>() + 2 * n * contours.size[1]);
      });
}

}  // namespace cpseg::cpu
