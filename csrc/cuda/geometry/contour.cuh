// View of one row of a tensor of contours, with the part of `Outline`'s interface that the mask kernels use.
#pragma once

#include "cuda/geometry/outline.cuh"
#include "cuda/kernels.h"

namespace cpseg::cuda {

struct Contour {
  using Batch = Tensor;
  static constexpr bool kHasParts = false;
  static constexpr int64_t first_part = 0, begin = 0;

  const Tensor& contours;
  int64_t offset, end;

  CPSEG_DEVICE Contour(const Tensor& batch, int64_t instance)
      : contours(batch), offset(instance * batch.stride[0]), end(batch.size[1]) {}

  CPSEG_DEVICE Point get_point(int64_t i) const {
    const int64_t x = offset + i * contours.stride[1], y = x + contours.stride[2];
    return {load_as_double(contours, x), load_as_double(contours, y)};
  }

  // Returns the edge that ends at point `i`.
  CPSEG_DEVICE Segment get_edge(int64_t i, int64_t&) const {
    return {get_point((i ? i : end) - 1), get_point(i)};
  }

  CPSEG_DEVICE bool is_hole(int64_t) const { return false; }
  CPSEG_DEVICE Box compute_box() const { return compute_outline_box(*this); }
};

// The instances of a `Shapes`, as a kernel parameter. `AnyOutline` is `Outline` or `Contour`.
template <class AnyOutline>
struct OutlineBatch {
  typename AnyOutline::Batch batch;
  int64_t count;

  CPSEG_DEVICE AnyOutline operator[](int64_t instance) const { return AnyOutline(batch, instance); }
};

// Calls `body` with the `OutlineBatch` of `shapes`.
template <class Body>
void visit_outlines(const Shapes& shapes, Body body) {
  if (shapes.has_contours) return body(OutlineBatch<Contour>{shapes.contours, shapes.contours.size[0]});
  body(OutlineBatch<Outline>{shapes.polygons, shapes.polygons.count});
}

}  // namespace cpseg::cuda
