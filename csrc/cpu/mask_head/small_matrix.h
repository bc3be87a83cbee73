// Register-tiled products of a small weight matrix with a row of cells. Each lane is one cell, and each
// weight is broadcast to all lanes.
#pragma once

#include "cpu/common/simd.h"

namespace cpseg::cpu {

// Output channels per register tile. AVX-512 has 32 vector registers, and the other instruction sets 16.
constexpr int kTileChannels = kLanes == 16 ? 8 : 4;

// `count` channels of `vectors` vectors of cells. The channels are padded to a multiple of kTileChannels.
struct Channels {
  Floats* data;
  int count, vectors;

  static constexpr int compute_pitch(int count) {
    return (count + kTileChannels - 1) / kTileChannels * kTileChannels;
  }
  // All channels of vector `v`.
  CPSEG_INLINE Floats* operator[](int v) const { return data + int64_t{v} * compute_pitch(count); }
};

// Calls `body(i, size)` for each pair of `count` items and for an odd last item. `size` is a compile-time
// constant.
template <class Body>
CPSEG_INLINE void for_each_pair(int count, Body body) {
  int i = 0;
  CPSEG_NO_UNROLL for (; i + 2 <= count; i += 2) body(i, std::integral_constant<int, 2>());
  if (i < count) body(i, std::integral_constant<int, 1>());
}

// Computes `z[o] = initialize(v, o) + sum over i of in[v][i] * weights[i][o]` for each vector v. `epilogue(v,
// first, z)` receives the kTileChannels outputs that start at `first`.
template <int kOutputs, class Initialize, class Epilogue>
CPSEG_INLINE void multiply_matrix(const Channels in, const float (*weights)[kOutputs], int output_count,
                                  Initialize initialize, Epilogue epilogue) {
  for_each_pair(in.vectors, [&](int v, auto size) {
    CPSEG_NO_UNROLL for (int first = 0; first < output_count; first += kTileChannels) {
      constexpr int kSize = size;
      Floats z[kSize][kTileChannels];
      CPSEG_UNROLLED_FOR (k, kSize)
        CPSEG_UNROLLED_FOR (o, kTileChannels) z[k][o] = initialize(v + k, first + o);
      // Not unrolled even for a constant count, because GCC's unrolled code is slower.
      CPSEG_NO_UNROLL for (int i = 0; i < in.count; ++i) {
        CPSEG_UNROLLED_FOR (o, kTileChannels)
          CPSEG_UNROLLED_FOR (k, kSize) z[k][o] = multiply_add(weights[i][first + o], in[v + k][i], z[k][o]);
      }
      CPSEG_UNROLLED_FOR (k, kSize) epilogue(v + k, first, z[k]);
    }
  });
}

// Adds to `sums[i][o]` the products `a[v][i] * b[v][o]` of every vector.
template <int kOutputs>
CPSEG_INLINE void accumulate_outer_products(const Channels a, const Channels b, Floats (*sums)[kOutputs]) {
  for_each_pair(a.count, [&](int i, auto size) {
    CPSEG_NO_UNROLL for (int first = 0; first < kOutputs; first += kTileChannels) {
      constexpr int kSize = size;
      Floats z[kSize][kTileChannels];
      CPSEG_UNROLLED_FOR (k, kSize)
        CPSEG_UNROLLED_FOR (o, kTileChannels) z[k][o] = Floats{};
      int v = 0;
      do {
        CPSEG_UNROLLED_FOR (o, kTileChannels) {
          const Floats y = keep_in_register(b[v][first + o]);
          CPSEG_UNROLLED_FOR (k, kSize) z[k][o] = multiply_add(a[v][i + k], y, z[k][o]);
        }
      } while (++v < a.vectors);
      CPSEG_UNROLLED_FOR (k, kSize)
        CPSEG_UNROLLED_FOR (o, kTileChannels) sums[i + k][first + o] += z[k][o];
    }
  });
}

}  // namespace cpseg::cpu
