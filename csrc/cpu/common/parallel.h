#pragma once

#include <atomic>
#include <exception>

#include "core/base.h"

namespace cpseg::cpu {

// The caller's torch.get_num_threads(). The bindings set it on every call.
inline thread_local int thread_count = 1;

struct NoScratch {};

// Calls `body(i)` for each i < `count`, or `body(i, scratch)` with one Scratch per thread. Each thread
// processes chunks of `grain` items. Runs on the calling thread if `count <= grain`. If items throw, the
// exception of the lowest index is rethrown.
template <class Scratch = NoScratch, class Body>
void parallel_for(int64_t count, int64_t grain, Body body) {
  std::atomic<int64_t> next{0};
  std::exception_ptr error;
  int64_t error_index = count;
  const auto run_worker = [&]() __attribute__((noinline)) {
    Scratch scratch;
    int64_t i = 0;
    try {
      while ((i = next.fetch_add(grain, std::memory_order_relaxed)) < count) {
        for (const int64_t end = minimum(i + grain, count); i < end; ++i) {
          if constexpr (std::is_invocable_v<Body, int64_t>) {
            body(i);
          } else {
            body(i, scratch);
          }
        }
      }
    } catch (...) {
#pragma omp critical
      if (i < error_index) {
        error_index = i;
        error = std::current_exception();
      }
    }
  };
  if (thread_count > 1 && count > grain) {
#pragma omp parallel num_threads(thread_count)
    run_worker();
  } else {
    run_worker();
  }
  if (error) std::rethrow_exception(error);
}

// Returns the number of items in a chunk of about `work_per_chunk` units of work.
inline int64_t compute_grain(int64_t work_per_chunk, int64_t work_per_item) {
  return 1 + work_per_chunk / maximum<int64_t>(work_per_item, 1);
}

}  // namespace cpseg::cpu
