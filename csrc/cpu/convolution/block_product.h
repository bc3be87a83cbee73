// The matrix product that both convolution algorithms use: a block of rows times a group of output channels.
#pragma once

#include <algorithm>

#include "cpu/common/buffer.h"
#include "cpu/common/parallel.h"
#include "cpu/common/simd.h"

namespace cpseg::cpu {

// The rows (pixels or Winograd tiles) in a block. A block is stored as [vectors of channels][kBlockRows].
constexpr int kBlockRows = 24;

constexpr int kAccumulatorCount = kLanes == 16 ? 24 : 12;  // three quarters of the vector registers

CPSEG_INLINE int count_vectors(int64_t value_count) { return ceil_div<int64_t>(value_count, kLanes); }

// Uninitialized, aligned vectors.
class VectorBuffer {
 public:
  Floats* resize(int64_t count) {
    return reinterpret_cast<Floats*>(align_pointer(values_.resize((count + 1) * kLanes)));
  }

 private:
  Buffer<float> values_;
};

// Cache lines that `multiply_block` prefetches, one in each iteration, so that their latency overlaps its
// arithmetic. Feature maps exceed the L2 cache, and their strided accesses would otherwise stall.
class PrefetchQueue {
 public:
  const float** next = nullptr;

  void clear() {
    lines_.clear();
    next = lines_.begin();
  }
  const float** end() const { return lines_.end(); }

  CPSEG_INLINE void push_range(const float* first, int64_t value_count) {
    constexpr int kLineLength = 64 / sizeof(float);
    const float** line = lines_.reserve_additional(maximum<int64_t>(value_count, 0) / kLineLength + 1);
    for (int64_t i = 0; i < value_count; i += kLineLength) *line++ = first + i;
    lines_.set_end(line);
    next = lines_.begin();
  }

 private:
  Buffer<const float*> lines_;
};

struct BlockScratch {
  VectorBuffer vectors;
  PrefetchQueue prefetches;
};

// Calls `body(first_row, count, next_count, scratch)` in parallel for each block of `row_count` rows. The
// same thread then processes the `next_count` rows that follow, which may be 0.
template <class Body>
void for_each_block(int64_t row_count, Body body) {
  const int64_t block_count = ceil_div<int64_t>(row_count, kBlockRows);
  const int64_t grain = ceil_div<int64_t>(block_count, 6 * thread_count);
  parallel_for<BlockScratch>(block_count, grain, [&](int64_t block, BlockScratch& scratch) {
    const auto count_rows = [&](int64_t index) {
      return int(clamp<int64_t>(row_count - index * kBlockRows, 0, kBlockRows));
    };
    scratch.prefetches.clear();
    body(block * kBlockRows, count_rows(block), (block + 1) % grain ? count_rows(block + 1) : 0, scratch);
  });
}

// Multiplies the first `row_count` rows of `block` by `weights` [segment_count * segment_length][kWidth] into
// `products` [kBlockRows][kWidth]. Each segment of a row starts a new vector. Later rows may be read too.
template <int kWidth>
__attribute__((noinline)) void multiply_block(const Floats* block, int row_count, int segment_count,
                                              int segment_length, const Floats* weights, Floats* products,
                                              PrefetchQueue& prefetches) {
  const float **line = prefetches.next, **last_line = prefetches.end();
  constexpr int kRows = kWidth == 1 ? 12 : kAccumulatorCount / kWidth;
  for (int first_row = 0; first_row < row_count; first_row += kRows) {
    Floats sums[kRows][kWidth] = {};
    const Floats *rows = block + first_row, *weight = weights;
    for (int segment = 0; segment < segment_count; ++segment) {
      for (int remaining = segment_length; remaining > 0; remaining -= kLanes, rows += kBlockRows) {
        const float *value = reinterpret_cast<const float*>(rows), *end = value + minimum(remaining, kLanes);
        do {
          Floats factors[kWidth];
          CPSEG_UNROLLED_FOR (v, kWidth) factors[v] = keep_in_register(weight[v]);
          __builtin_prefetch(weight + 16 * kWidth);
          if (line < last_line) __builtin_prefetch(*line++, 0, 2);
#pragma GCC unroll 12
          for (int row = 0; row < kRows; ++row) {
            const Floats input = splat<Floats>(value[row * kLanes]);
            CPSEG_UNROLLED_FOR (v, kWidth) sums[row][v] = multiply_add(input, factors[v], sums[row][v]);
          }
          weight += kWidth;
        } while (++value < end);
      }
    }
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row)
      CPSEG_UNROLLED_FOR (v, kWidth) products[(first_row + row) * kWidth + v] = sums[row][v];
  }
  prefetches.next = line;
}

}  // namespace cpseg::cpu
