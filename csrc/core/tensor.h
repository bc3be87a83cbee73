// A non-owning tensor view and the 16-bit floating-point types. Independent of torch headers.
#pragma once

#include "core/base.h"

namespace cpseg {

struct Half {
  std::uint16_t bits;
};

struct BFloat16 {
  std::uint16_t bits;
};

// The conversions are branch-free, so that loops over them vectorize.
CPSEG_INLINE float to_float(float value) { return value; }

CPSEG_INLINE float to_float(std::int8_t value) { return value; }

CPSEG_INLINE float to_float(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

CPSEG_INLINE float to_float(Half value) {
  const uint32_t bits = value.bits, magnitude = bits & 0x7fff;
  const uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00 ? 224u : 112u) << 23);
  const uint32_t subnormal = bit_cast<uint32_t>(float(int(magnitude)) * 0x1p-24f);
  return bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

// Rounds to nearest, ties to even.
template <class T>
CPSEG_INLINE T from_float(float value) {
  return value;
}

template <>
CPSEG_INLINE BFloat16 from_float(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  return {std::uint16_t(value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

template <>
CPSEG_INLINE Half from_float(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffff;
  const uint32_t normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
  const uint32_t finite = magnitude < (113u << 23) ? subnormal : minimum(normal, 0x7c00u);
  return {std::uint16_t((value != value ? 0x7e00 : finite) | (bits >> 16 & 0x8000))};
}

// Only floating-point dtypes vary at run time; each op's contract fixes all other dtypes.
enum class DType { kFloat32, kFloat16, kBFloat16, kOther };

// Strides are in elements. A None argument has `data == nullptr`.
struct Tensor {
  static constexpr int kMaxDims = 5;

  void* data = nullptr;
  DType dtype = DType::kOther;
  int64_t size[kMaxDims] = {}, stride[kMaxDims] = {};

  template <class T>
  CPSEG_INLINE T* as() const {
    return static_cast<T*>(data);
  }
  CPSEG_INLINE explicit operator bool() const { return data != nullptr; }
};

// Returns the element at `offset` of a floating-point tensor, whose dtype is float64 if it is kOther.
CPSEG_INLINE double load_as_double(const Tensor& tensor, int64_t offset) {
  if (tensor.dtype == DType::kFloat32) return tensor.as<float>()[offset];
  if (tensor.dtype == DType::kFloat16) return to_float(tensor.as<Half>()[offset]);
  if (tensor.dtype == DType::kBFloat16) return to_float(tensor.as<BFloat16>()[offset]);
  return tensor.as<double>()[offset];
}

// Calls `body` with the tensor's data, cast to a pointer to its floating-point dtype.
template <class Body>
void visit_floats(const Tensor& tensor, Body body) {
  switch (tensor.dtype) {
    case DType::kFloat16:
      return body(tensor.as<Half>());
    case DType::kBFloat16:
      return body(tensor.as<BFloat16>());
    default:
      return body(tensor.as<float>());
  }
}

}  // namespace cpseg
