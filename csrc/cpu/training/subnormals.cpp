#include <memory>

#include "cpu/common/parallel.h"
#include "cpu/common/simd_math.h"
#include "cpu/training/kernels.h"

namespace cpseg::cpu {

void set_flush_subnormals(bool is_enabled) {
#pragma omp parallel num_threads(thread_count) if (thread_count > 1)
  {
    thread_local std::unique_ptr<FlushSubnormals> guard;
    guard.reset();
    if (is_enabled) guard = std::make_unique<FlushSubnormals>();
  }
}

}  // namespace cpseg::cpu
