// Kernel launch with error checking. All launches go through `launch_kernel`.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <climits>
#include <stdexcept>
#include <string>

#include "cuda/kernels.h"

namespace cpseg::cuda {

inline std::atomic<int64_t> launch_count{0};

template <class... Parameters, class... Arguments>
void launch_kernel(const LaunchContext& context, void (*kernel)(Parameters...), int64_t block_count,
                   int threads_per_block, const Arguments&... arguments) {
  if (block_count > INT_MAX)
    throw std::length_error("the grid size exceeds 2^31 - 1 CUDA blocks; split the input");
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(unsigned(block_count));
  config.blockDim = dim3(unsigned(threads_per_block));
  config.stream = static_cast<cudaStream_t>(context.stream);
  const cudaError_t error = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA kernel launch failed: ") + cudaGetErrorString(error));
  }
  ++launch_count;
}

}  // namespace cpseg::cuda
