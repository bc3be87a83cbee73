// Vectorized elementary functions, accurate to a few ulp. NaN propagates.
#pragma once

#include <initializer_list>

#include "cpu/common/simd.h"

namespace cpseg::cpu {

constexpr float kLog2E = 1.44269504f;

CPSEG_INLINE Floats sqrt_lanes(Floats x) {
  float values[kLanes];
  store(values, x);
#pragma omp simd
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = std::sqrt(values[lane]);
  return load<Floats>(values);
}

// The argument is clamped to [-87, 87], so the result and its reciprocal are normal numbers.
CPSEG_INLINE Floats exp_lanes(Floats x) {
  x = minimum(splat<Floats>(87.0f), maximum(splat<Floats>(-87.0f), x));
  const Floats rounding_bias = splat<Floats>(0x1.8p23f), shifted = multiply_add(kLog2E, x, rounding_bias);
  const Floats n = shifted - rounding_bias;  // x = n log 2 + r, and the low bits of `shifted` hold n
  const Floats r = multiply_add(2.12194440e-4f, n, multiply_add(-0.693359375f, n, x));
  Floats series = splat<Floats>(1.0f / 720);
  for (const float coefficient : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = multiply_add(series, r, splat<Floats>(coefficient));
#if defined(__AVX512F__)
  return _mm512_scalef_ps(series, n);
#else
  return series * Floats((UInts(shifted) + 127) << 23);
#endif
}

// Computes 2^x in place, with x clamped to [-126, 126]. The N vectors are interleaved to hide the latency of
// each one's dependency chain.
template <int N>
CPSEG_INLINE void exp2_lanes(Floats (&x)[N]) {
  const Floats rounding_bias = splat<Floats>(0x1.8p23f + 127);
  Floats shifted[N], r[N];  // x = n + r, and the low bits of `shifted` hold the exponent field of 2^n
  CPSEG_UNROLLED_FOR (k, N) x[k] = minimum(splat<Floats>(126.0f), maximum(splat<Floats>(-126.0f), x[k]));
  CPSEG_UNROLLED_FOR (k, N) shifted[k] = x[k] + rounding_bias;
  CPSEG_UNROLLED_FOR (k, N) {
    r[k] = x[k] - (shifted[k] - rounding_bias);
    x[k] = splat<Floats>(0.00132647273f);
  }
#pragma GCC unroll 5
  for (const float coefficient :
       {0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1.0f})  // a minimax fit
    CPSEG_UNROLLED_FOR (k, N) x[k] = multiply_add(x[k], r[k], splat<Floats>(coefficient));
  CPSEG_UNROLLED_FOR (k, N) x[k] *= Floats(UInts(shifted[k]) << 23);
}

// The natural logarithm of positive normal numbers, to about an ulp; infinity and NaN pass through.
// With x = m * 2^e and m near 1, log m is the series of 2 atanh((m - 1) / (m + 1)).
CPSEG_INLINE Floats log_lanes(Floats x) {
  const Ints exponent = (Ints(x) - 0x3f3504f3) >> 23;  // the bits of sqrt(1/2)
  const Floats m = Floats(Ints(x) - exponent * (1 << 23)), t = (m - 1) / (m + 1), u = t * t;
  const Floats series = 2 * t + t * u * (2.0f / 3 + u * (2.0f / 5 + u * (2.0f / 7 + u * (2.0f / 9))));
  return x < HUGE_VALF ? series + __builtin_convertvector(exponent, Floats) * 0.69314718f : x;
}

// log(1 + x) for x in [0, 1], from the series of 2 atanh(x / (2 + x)).
CPSEG_INLINE Floats log1p_lanes(Floats x) {
  const Floats z = x / (2 + x), square = z * z;
  Floats series = splat<Floats>(2.0f / 13);
  for (const float coefficient : {2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f})
    series = multiply_add(series, square, splat<Floats>(coefficient));
  return z * series;
}

// Scope guard that makes the calling thread flush subnormals to zero. Gradients of saturated sigmoids are
// often subnormal, and each such operation takes about 100 cycles on some processors.
class FlushSubnormals {
#ifdef __SSE2__
 public:
  FlushSubnormals() { _mm_setcsr(saved_csr_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_csr_); }

 private:
  const unsigned saved_csr_ = _mm_getcsr();
#endif
};

}  // namespace cpseg::cpu
