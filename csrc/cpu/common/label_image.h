#pragma once

#include "core/tensor.h"

namespace cpseg::cpu {

// Calls `body` with `labels` reinterpreted as unsigned integers of `itemsize` bytes, without a copy.
template <class Body>
void visit_labels(const Tensor& labels, int itemsize, Body body) {
  switch (itemsize) {
    case 1:
      return body(labels.as<const uint8_t>());
    case 2:
      return body(labels.as<const std::uint16_t>());
    case 4:
      return body(labels.as<const uint32_t>());
    default:
      return body(labels.as<const uint64_t>());
  }
}

}  // namespace cpseg::cpu
