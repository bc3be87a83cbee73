// Warp and block collectives. Every thread of the warp or block must execute each call. The reduction order
// is fixed, so results are deterministic.
#pragma once

#include <cuda_runtime.h>

#include "core/base.h"

#define CPSEG_DEVICE __device__ __forceinline__

namespace cpseg::cuda {

constexpr int kWarpSize = 32;
constexpr uint32_t kFullMask = ~0u;

CPSEG_DEVICE int get_lane_index() { return threadIdx.x % kWarpSize; }
CPSEG_DEVICE int get_warp_index() { return threadIdx.x / kWarpSize; }
CPSEG_DEVICE int64_t get_global_thread_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

CPSEG_DEVICE uint32_t ballot(bool predicate) { return __ballot_sync(kFullMask, predicate); }
CPSEG_DEVICE int find_lowest_bit(uint32_t bits) { return __ffs(int(bits)) - 1; }
CPSEG_DEVICE int find_highest_bit(uint32_t bits) { return 31 - __clz(int(bits)); }

template <class T>
CPSEG_DEVICE T broadcast_from_lane(T value, int lane) {
  return __shfl_sync(kFullMask, value, lane);
}

struct SumOp {
  template <class T>
  CPSEG_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct MinOp {
  template <class T>
  CPSEG_DEVICE T operator()(T a, T b) const {
    return minimum(a, b);
  }
};

struct MaxOp {
  template <class T>
  CPSEG_DEVICE T operator()(T a, T b) const {
    return maximum(a, b);
  }
};

// Reduces each group of `kLanes` consecutive lanes separately. Every lane receives its group's result.
template <int kLanes = kWarpSize, class T, class Combine>
CPSEG_DEVICE T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int step = kLanes / 2; step; step /= 2)
    value = combine(value, __shfl_xor_sync(kFullMask, value, step));
  return value;
}

// Inclusive prefix sum over the lanes of the warp.
template <class T>
CPSEG_DEVICE T warp_inclusive_sum(T value) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const T preceding = __shfl_up_sync(kFullMask, value, step);
    if (get_lane_index() >= step) value += preceding;
  }
  return value;
}

// Transposes a 32x32 bit matrix: bit j of lane i becomes bit i of lane j.
CPSEG_DEVICE uint32_t warp_transpose(uint32_t bits) {
  uint32_t low = 0xffff;
#pragma unroll
  for (int step = kWarpSize / 2; step; step /= 2, low ^= low << step) {
    const uint32_t other = __shfl_xor_sync(kFullMask, bits, step);
    bits = get_lane_index() & step ? (bits & ~low) | (other >> step & low)
                                   : (bits & low) | (other << step & ~low);
  }
  return bits;
}

// The result is valid in thread 0 only. Each instantiation has one shared buffer and no trailing barrier, so
// a kernel may call it once per `Combine` type.
template <class T, class Combine>
CPSEG_DEVICE T block_reduce(T value, Combine combine) {
  __shared__ T warp_results[kWarpSize];
  value = warp_reduce(value, combine);
  if (get_lane_index() == 0) warp_results[get_warp_index()] = value;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (unsigned warp = 1; warp < blockDim.x / kWarpSize; ++warp) value = combine(value, warp_results[warp]);
  }
  return value;
}

}  // namespace cpseg::cuda
