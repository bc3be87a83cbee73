// Definitions shared by all core headers. The core is plain arithmetic that both g++ and nvcc compile. A
// function templated on `Real` accepts scalars and, in the CPU kernels, SIMD vectors.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define CPSEG_INLINE __host__ __device__ __forceinline__
#else
#define CPSEG_INLINE inline __attribute__((always_inline))
#endif

namespace cpseg {

using std::int64_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

struct Size {
  int height, width;
  CPSEG_INLINE int64_t area() const { return int64_t{height} * width; }
};

// minimum() and maximum() return `b` if either argument is NaN, like the x86 instructions.
template <class T>
CPSEG_INLINE T minimum(T a, T b) {
  return a < b ? a : b;
}

template <class T>
CPSEG_INLINE T maximum(T a, T b) {
  return a > b ? a : b;
}

// Returns `low` if `value` is NaN.
template <class T>
CPSEG_INLINE T clamp(T value, T low, T high) {
  return minimum(maximum(value, low), high);
}

// Broadcasts `value` to every lane of `Real`.
template <class Real, class Scalar>
CPSEG_INLINE Real splat(Scalar value) {
  return value - Real{};
}

template <class T>
CPSEG_INLINE T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class To, class From>
CPSEG_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

}  // namespace cpseg
