// Replaces CUDA's header of this name, so that g++ compiles csrc/cuda unchanged. It has only what
// those kernels use. scheduler.cpp runs their threads.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
// One block runs at a time. shared_memory.ld gathers these variables, which are poisoned before each block.
#define __shared__ static

struct dim3 {
  unsigned x;
  dim3(unsigned count = 1) : x(count) {}
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

using cudaStream_t = void*;
using cudaError_t = const char*;  // the message itself
constexpr cudaError_t cudaSuccess = nullptr;
inline const char* cudaGetErrorString(cudaError_t error) { return error; }

struct cudaFuncAttributes {};
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) { return cudaSuccess; }

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

namespace emulation {

cudaError_t run(const cudaLaunchConfig_t& config, const std::function<void()>& kernel);

// Each waits for the whole warp, or block, to reach the same line.
const std::uint64_t* synchronize_warp(int line, unsigned mask,
                                      std::uint64_t value);  // returns every lane's value
int synchronize_block(int line, bool vote);                  // returns the count of votes

template <class T>
T shuffle(int line, unsigned mask, T value, unsigned lane) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  std::memcpy(&value, synchronize_warp(line, mask, bits) + lane % 32, sizeof value);
  return value;
}

template <class T, class Update>
T update(T* address, Update next) {
  const T before = *address;
  *address = next(before);
  return before;
}

}  // namespace emulation

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert(sizeof(std::tuple<Parameters...>) <= 4096, "before CUDA 12.1, parameters must fit in 4 KB");
  return emulation::run(*config, [&] { kernel(arguments...); });
}

inline void __syncthreads(int line = __builtin_LINE()) { emulation::synchronize_block(line, false); }
inline int __syncthreads_count(bool vote, int line = __builtin_LINE()) {
  return emulation::synchronize_block(line, vote);
}
inline int __syncthreads_or(bool vote, int line = __builtin_LINE()) {
  return emulation::synchronize_block(line, vote) > 0;
}
inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  emulation::synchronize_warp(line, mask, 0);
}

inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  const std::uint64_t* votes = emulation::synchronize_warp(line, mask, vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane]) << lane;
  return bits;
}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int line = __builtin_LINE()) {
  return emulation::shuffle(line, mask, value, lane);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int line = __builtin_LINE()) {
  return emulation::shuffle(line, mask, value, threadIdx.x ^ flip);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int line = __builtin_LINE()) {
  return emulation::shuffle(line, mask, value, threadIdx.x % 32 < delta ? threadIdx.x : threadIdx.x - delta);
}

inline int atomicAdd(int* address, int value) {
  return emulation::update(address, [=](int old) { return old + value; });
}

inline unsigned atomicOr(unsigned* address, unsigned value) {
  return emulation::update(address, [=](unsigned old) { return old | value; });
}

inline unsigned long long atomicMin(unsigned long long* address, unsigned long long value) {
  return emulation::update(address, [=](unsigned long long old) { return old < value ? old : value; });
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return unsigned((std::uint64_t{high} << 32 | low) >> shift % 32);
}
