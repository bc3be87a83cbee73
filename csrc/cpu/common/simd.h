// SIMD vectors of the widest type that the build targets. setup.py compiles csrc/cpu once per instruction
// set, and the package loads the build that the processor supports.
#pragma once

#include <type_traits>

#include "core/tensor.h"

#ifdef __SSE2__
// GCC 12 warns about the uninitialized vectors inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace cpseg::cpu {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

constexpr int kLanes = kVectorBytes / 4, kDoubleLanes = kVectorBytes / 8;

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Doubles = double __attribute__((vector_size(kVectorBytes)));
using TwoDoubles = double __attribute__((vector_size(16)));
using Ints = int __attribute__((vector_size(kVectorBytes)));
using UInts = uint32_t __attribute__((vector_size(kVectorBytes)));
using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));

}  // namespace cpseg::cpu

// GCC would compile the general forms as a comparison and a blend.
#define CPSEG_MIN_MAX(Vector, min_intrinsic, max_intrinsic)                                    \
  template <>                                                                                  \
  CPSEG_INLINE cpseg::cpu::Vector cpseg::minimum(cpseg::cpu::Vector a, cpseg::cpu::Vector b) { \
    return min_intrinsic(a, b);                                                                \
  }                                                                                            \
  template <>                                                                                  \
  CPSEG_INLINE cpseg::cpu::Vector cpseg::maximum(cpseg::cpu::Vector a, cpseg::cpu::Vector b) { \
    return max_intrinsic(a, b);                                                                \
  }
#ifdef __SSE2__
CPSEG_MIN_MAX(TwoDoubles, _mm_min_pd, _mm_max_pd)
#endif
#if defined(__AVX512F__)
CPSEG_MIN_MAX(Floats, _mm512_min_ps, _mm512_max_ps)
CPSEG_MIN_MAX(Doubles, _mm512_min_pd, _mm512_max_pd)
#elif defined(__AVX2__)
CPSEG_MIN_MAX(Floats, _mm256_min_ps, _mm256_max_ps)
CPSEG_MIN_MAX(Doubles, _mm256_min_pd, _mm256_max_pd)
#endif

namespace cpseg::cpu {

// A loop that is fully unrolled, so that its arrays stay in registers, and a pragma that disables unrolling.
#define CPSEG_UNROLLED_FOR(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < count; ++i)
#define CPSEG_NO_UNROLL _Pragma("GCC unroll 1")

template <class Vector>
CPSEG_INLINE Vector load(const void* source) {
  Vector vector;
  memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
CPSEG_INLINE void store(void* destination, Vector vector) {
  memcpy(destination, &vector, sizeof vector);
}

// Rounds `pointer` up to a multiple of kVectorBytes, so that no vector straddles two cache lines.
template <class T>
CPSEG_INLINE T* align_pointer(T* pointer) {
  return pointer + -reinterpret_cast<uintptr_t>(pointer) % kVectorBytes / sizeof(T);
}

CPSEG_INLINE Ints get_lane_indices() {
  Ints index;
  for (int lane = 0; lane < kLanes; ++lane) index[lane] = lane;
  return index;
}

// Loads kLanes values of any floating-point type.
template <class T>
CPSEG_INLINE Floats load_floats(const T* source) {
  float values[kLanes];
#pragma omp simd
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = to_float(source[lane]);
  return load<Floats>(values);
}

CPSEG_INLINE Floats load_floats(const float* source) { return load<Floats>(source); }

template <class T>
CPSEG_INLINE void store_floats(T* destination, Floats values) {
#pragma omp simd
  for (int lane = 0; lane < kLanes; ++lane) destination[lane].bits = from_float<T>(values[lane]).bits;
}

CPSEG_INLINE void store_floats(float* destination, Floats values) { store(destination, values); }

// Loads `count` values and zeroes the remaining lanes. Reads no memory past them.
template <class T>
CPSEG_INLINE Floats load_floats(const T* source, int count) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>) return _mm512_maskz_loadu_ps((1u << count) - 1, source);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<T, float>)
    return _mm256_maskload_ps(source, __m256i(get_lane_indices() < count));
#endif
  Floats values{};
  for (int lane = 0; lane < count; ++lane) values[lane] = to_float(source[lane]);
  return values;
}

template <class T>
CPSEG_INLINE void store_floats(T* destination, Floats values, int count) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>)
    return _mm512_mask_storeu_ps(destination, (1u << count) - 1, values);
#endif
  for (int lane = 0; lane < count; ++lane) destination[lane] = from_float<T>(values[lane]);
}

// Compile-time lane count that selects the unmasked overloads.
using AllLanes = std::integral_constant<int, kLanes>;

template <class T>
CPSEG_INLINE Floats load_floats(const T* source, AllLanes) {
  return load_floats(source);
}

template <class T>
CPSEG_INLINE void store_floats(T* destination, Floats values, AllLanes) {
  store_floats(destination, values);
}

// Calls `body(i, lanes)` for each vector of `count` values. `lanes` is AllLanes, or an int for the remainder.
template <class Body>
CPSEG_INLINE __attribute__((flatten)) void for_each_vector(int count, Body body) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, AllLanes());
  if (i < count) body(i, count - i);
}

// a * b + c, fused if the instruction set supports it.
CPSEG_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

CPSEG_INLINE Floats multiply_add(float a, Floats b, Floats c) { return multiply_add(splat<Floats>(a), b, c); }

// values[index[lane]] in each lane.
CPSEG_INLINE Floats permute(Floats values, Ints index) { return __builtin_shuffle(values, index); }

// Prevents GCC from reloading `value` for each use; the inner loops are bound by load throughput.
CPSEG_INLINE Floats keep_in_register(Floats value) {
#ifdef __AVX2__
  asm("" : "+v"(value));
#endif
  return value;
}

CPSEG_INLINE float sum_lanes(Floats values) {
#pragma GCC unroll 4
  for (int step = kLanes / 2; step > 0; step /= 2) values += permute(values, get_lane_indices() ^ step);
  return values[0];
}

CPSEG_INLINE float min_lanes(Floats values) {
#pragma GCC unroll 4
  for (int step = kLanes / 2; step > 0; step /= 2)
    values = minimum(values, permute(values, get_lane_indices() ^ step));
  return values[0];
}

// Whether any bit is set.
template <class Vector>
CPSEG_INLINE bool any(Vector vector) {
#if defined(__AVX512F__)
  return _mm512_test_epi64_mask(__m512i(vector), __m512i(vector));
#elif defined(__AVX2__)
  return !_mm256_testz_si256(__m256i(vector), __m256i(vector));
#else
  const auto halves = bit_cast<uint64_t __attribute__((vector_size(16)))>(vector);
  return halves[0] | halves[1];
#endif
}

// `values` where `mask` is set, and zeros elsewhere.
CPSEG_INLINE Floats select_or_zero(Ints mask, Floats values) { return Floats(Ints(values) & mask); }

CPSEG_INLINE Floats abs_lanes(Floats values) { return select_or_zero(splat<Ints>(0x7fffffff), values); }

// Bit i of the result is set if byte i is nonzero.
CPSEG_INLINE uint64_t get_nonzero_bitmask(Bytes bytes) {
#if defined(__AVX512F__)
  return _mm512_test_epi8_mask(__m512i(bytes), __m512i(bytes));
#elif defined(__AVX2__)
  return ~uint32_t(_mm256_movemask_epi8(__m256i(bytes == 0)));
#elif defined(__SSE2__)
  return _mm_movemask_epi8(__m128i(bytes == 0)) ^ 0xffff;
#else
  uint64_t bits = 0;
  for (int i = 0; i < kVectorBytes; ++i) bits |= uint64_t{bytes[i] != 0} << i;
  return bits;
#endif
}

// Bit i of the result is set if lane i of the comparison result `mask` is set.
CPSEG_INLINE uint64_t to_bitmask(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Floats(mask));
#else
  uint64_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= uint64_t(mask[lane] & 1) << lane;
  return bits;
#endif
}

// Returns the index of the first set lane. At least one lane of `mask` must be set.
CPSEG_INLINE int find_first_lane(Ints mask) { return __builtin_ctzll(to_bitmask(mask)); }

}  // namespace cpseg::cpu
