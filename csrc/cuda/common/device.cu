#include "cuda/common/launch.cuh"

namespace cpseg::cuda {

// Never launched. The runtime can describe it only if the module has code that the device and driver accept.
__global__ void __launch_bounds__(1) probe_device_kernel() {}

int64_t get_launch_count() { return launch_count; }

std::string get_device_error() {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, probe_device_kernel);
  return error == cudaSuccess ? "" : cudaGetErrorString(error);
}

}  // namespace cpseg::cuda
