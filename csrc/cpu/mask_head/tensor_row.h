#pragma once

#include "cpu/common/simd.h"

namespace cpseg::cpu {

// Row `i` of the 2D map formed by dimensions `dim` and `dim + 1` of `tensor`. read() and write() convert it
// to and from float32 vectors that are `pitch` vectors apart.
class TensorRow {
 public:
  TensorRow(const Tensor& tensor, int dim, int64_t offset, int i)
      : tensor_(tensor),
        offset_(offset + i * tensor.stride[dim]),
        step_(tensor.stride[dim + 1]),
        width_(int(tensor.size[dim + 1])) {}

  // Lanes past the row's end become zero.
  void read(Floats* output, int pitch = 1) const {
    for_each([=](auto* cells, int v, auto lanes) {
      Floats values{};
      if (step_ == 1) {
        values = load_floats(cells, lanes);
      } else {
        for (int lane = 0; lane < lanes; ++lane) values[lane] = to_float(cells[lane * step_]);
      }
      output[int64_t{v} * pitch] = values;
    });
  }

  void write(const Floats* source, int pitch = 1) const {
    for_each([=](auto* cells, int v, auto lanes) {
      const Floats values = source[int64_t{v} * pitch];
      if (step_ == 1) return store_floats(cells, values, lanes);
      for (int lane = 0; lane < lanes; ++lane)
        cells[lane * step_] = from_float<std::remove_pointer_t<decltype(cells)>>(values[lane]);
    });
  }

 private:
  template <class Body>
  void for_each(Body body) const {
    visit_floats(tensor_, [&](auto* data) {
      for_each_vector(
          width_, [&](int j, auto lanes) { body(data + offset_ + j * step_, unsigned(j) / kLanes, lanes); });
    });
  }

  const Tensor& tensor_;
  const int64_t offset_, step_;
  const int width_;
};

}  // namespace cpseg::cpu
