// Runs a grid on one host thread, with a fiber for each CUDA thread of a block.
//
// The schedule is adversarial but deterministic: blocks, warps and lanes run in permuted orders. A lane runs
// until it blocks, and in half of the blocks so does a whole warp, so a missing barrier causes a stale read
// or an early write. The launch fails if threads block at different lines, or on a thread that has returned.

#include <cuda_runtime.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#ifndef __SANITIZE_ADDRESS__
#define __sanitizer_start_switch_fiber(...)
#define __sanitizer_finish_switch_fiber(...)
#endif
#define UNSANITIZED __attribute__((no_sanitize("address", "undefined"), noinline))

extern "C" char shared_memory_begin[], shared_memory_end[];

namespace emulation {
namespace {

constexpr unsigned kWarpSize = 32, kMaxThreads = 1024;
constexpr size_t kStackBytes = 1 << 16;

enum class State { kReady, kAtWarp, kAtBlock, kReturned };

struct Fiber {
  void* jump[5];  // for __builtin_setjmp, which unlike swapcontext makes no system call
  const void* stack;
  size_t stack_bytes;
  bool started;  // false again if a failed launch abandons it
  State state;
  int line;
  std::uint64_t value;
};

Fiber host, fibers[kMaxThreads];
std::uint64_t lane_values[kMaxThreads];  // each lane's value at its warp's last synchronization
int block_vote_count;
const std::function<void()>* kernel;
std::minstd_rand generator;

void thread_main();

UNSANITIZED void resume(Fiber& fiber) {
  if (fiber.started) __builtin_longjmp(fiber.jump, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {const_cast<void*>(fiber.stack), 0, fiber.stack_bytes};
  makecontext(&context, thread_main, 0);
  fiber.started = true;
  setcontext(&context);
}

UNSANITIZED void switch_fiber(Fiber& from, Fiber& to) {
  [[maybe_unused]] void* volatile fake_stack = nullptr;
  __sanitizer_start_switch_fiber(const_cast<void**>(&fake_stack), to.stack, to.stack_bytes);
  if (!__builtin_setjmp(from.jump)) resume(to);
  __sanitizer_finish_switch_fiber(fake_stack, &from == &host ? nullptr : &host.stack,
                                  &from == &host ? nullptr : &host.stack_bytes);
}

void wait(State state, int line, std::uint64_t value) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state;
  self.line = line;
  self.value = value;
  switch_fiber(self, host);
}

void thread_main() {
  __sanitizer_finish_switch_fiber(nullptr, &host.stack, &host.stack_bytes);
  for (;;) {
    (*kernel)();
    wait(State::kReturned, 0, 0);
  }
}

std::vector<unsigned> make_permutation(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  return order;
}

bool wait_at_same_line(const Fiber* first, unsigned count) {
  return std::all_of(first, first + count, [=](const Fiber& fiber) {
    return fiber.state == first->state && fiber.line == first->line;
  });
}

// Runs each lane until it blocks. Returns false if they block at different lines.
bool step_warp(unsigned first) {
  const unsigned start = generator(), stride = generator() | 1;
  for (unsigned i = 0; i < kWarpSize; ++i) {
    threadIdx.x = first + (start + i * stride) % kWarpSize;
    switch_fiber(host, fibers[threadIdx.x]);
  }
  if (!wait_at_same_line(fibers + first, kWarpSize)) return false;
  for (unsigned i = first; i < first + kWarpSize && fibers[i].state == State::kAtWarp; ++i) {
    lane_values[i] = fibers[i].value;
    fibers[i].state = State::kReady;
  }
  return true;
}

// AddressSanitizer's red zones lie between the variables.
UNSANITIZED void poison_shared_memory() {
  using Word = volatile std::uint32_t;
  const std::uint32_t poison = generator() | 0x40404040;
  for (char* address = shared_memory_begin; address + sizeof(Word) <= shared_memory_end;
       address += sizeof(Word)) {
    *reinterpret_cast<Word*>(address) = poison;
  }
}

cudaError_t run_block(unsigned threads) {
  poison_shared_memory();
  const bool run_until_blocked = generator() % 2;
  do {
    for (unsigned i = 0; i < threads; ++i) fibers[i].state = State::kReady;
    const std::vector<unsigned> warps = make_permutation(threads / kWarpSize);
    for (bool made_progress = true; std::exchange(made_progress, false);) {
      for (const unsigned warp : warps) {
        while (fibers[warp * kWarpSize].state == State::kReady) {
          if (!step_warp(warp * kWarpSize)) return "the lanes of a warp wait at different lines";
          made_progress = true;
          if (!run_until_blocked) break;
        }
      }
    }
    if (!wait_at_same_line(fibers, threads)) return "the threads of a block wait at different barriers";
    block_vote_count =
        std::count_if(fibers, fibers + threads, [](const Fiber& fiber) { return fiber.value; });
  } while (fibers[0].state == State::kAtBlock);
  return cudaSuccess;
}

// Each stack ends at a page that cannot be touched, and starts at its own offset within the cache's sets.
void allocate_stack(Fiber& fiber) {
  char* pages =
      static_cast<char*>(mmap(nullptr, 2 * kStackBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(pages + kStackBytes, kStackBytes, PROT_READ | PROT_WRITE);
  fiber.stack = pages + kStackBytes;
  fiber.stack_bytes = kStackBytes - (&fiber - fibers) % 16 * 256;
}

}  // namespace

const std::uint64_t* synchronize_warp(int line, unsigned mask, std::uint64_t value) {
  if (mask != ~0u) __builtin_trap();  // only whole warps are emulated
  wait(State::kAtWarp, line, value);
  return lane_values + threadIdx.x / kWarpSize * kWarpSize;
}

int synchronize_block(int line, bool vote) {
  wait(State::kAtBlock, line, vote);
  return block_vote_count;
}

cudaError_t run(const cudaLaunchConfig_t& config, const std::function<void()>& body) {
  const unsigned blocks = config.gridDim.x, threads = config.blockDim.x;
  if (!blocks || blocks > INT32_MAX || !threads || threads > kMaxThreads) return "invalid configuration";
  if (threads % kWarpSize) return "only whole warps are emulated";
  for (unsigned i = 0; i < threads; ++i) {
    if (!fibers[i].stack) allocate_stack(fibers[i]);
  }
  host.started = true;
  kernel = &body;
  gridDim = blocks;
  blockDim = threads;
  generator.seed(blocks * kMaxThreads + threads);
  for (const unsigned block : make_permutation(blocks)) {
    blockIdx = block;
    if (const cudaError_t error = run_block(threads)) {
      for (unsigned i = 0; i < threads; ++i) {
        fibers[i].started = false;
        ASAN_UNPOISON_MEMORY_REGION(fibers[i].stack, fibers[i].stack_bytes);
      }
      return error;
    }
  }
  return cudaSuccess;
}

}  // namespace emulation
