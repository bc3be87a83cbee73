// Single-threaded products of float32 matrices that fit in the cache.
#pragma once

#include "cpu/common/buffer.h"
#include "cpu/common/simd.h"

namespace cpseg::cpu {

constexpr int kTileRows = 6, kTileVectors = kLanes == 16 ? 4 : 2;  // the accumulators fill most registers

CPSEG_INLINE int round_up_to_lanes(int count) { return ceil_div(count, kLanes) * kLanes; }

// Returns uninitialized, vector-aligned memory for `count` values.
inline float* resize_aligned(Buffer<float>& buffer, int64_t count) {
  return align_pointer(buffer.resize(count + kLanes));
}

// c[rows,columns] = a[rows,depth] b[depth,columns], or c += with `accumulate`. The rows of c are
// contiguous, and `columns` is a multiple of kLanes.
struct Matmul {
  const float* a;
  int64_t a_row_stride, a_depth_stride;
  const float* b;
  int64_t b_stride;
  float* c;
  int64_t c_stride;
  int rows, depth, columns;
  bool accumulate = false;
  bool is_lower_triangle = false;    // skips the tiles above the diagonal
  int64_t b_vector_stride = kLanes;  // between the vectors of a row of b

  void run() const {
    for (int column = 0; column < columns;) {
      // Equal widths avoid a last tile of one vector, which is bound by loads.
      const int remaining = (columns - column) / kLanes;
      const int vector_count = ceil_div(remaining, ceil_div(remaining, kTileVectors));
      run_columns<kTileVectors>(column, vector_count);
      column += vector_count * kLanes;
    }
  }

 private:
  template <int kVectors>
  void run_columns(int column, int vector_count) const {
    if constexpr (kVectors > 1) {
      if (vector_count < kVectors) return run_columns<kVectors - 1>(column, vector_count);
    }
    for (int row = is_lower_triangle ? column : 0; row < rows; row += kTileRows)
      run_tile<kVectors>(row, column);
  }

  template <int kVectors>
  __attribute__((noinline)) void run_tile(int row, int column) const {
    const int row_count = minimum(kTileRows, rows - row);
    const float* a_rows[kTileRows];  // rows past the end repeat the last one, and are not stored
    CPSEG_UNROLLED_FOR (i, kTileRows) a_rows[i] = a + (row + minimum(i, row_count - 1)) * a_row_stride;
    Floats sums[kTileRows][kVectors];
    CPSEG_UNROLLED_FOR (i, kTileRows) {
      CPSEG_UNROLLED_FOR (j, kVectors) sums[i][j] = Floats{};
    }
    const float* b_row = b + column / kLanes * b_vector_stride;
    CPSEG_NO_UNROLL
    for (int64_t k = 0, offset = 0; k < depth; ++k, offset += a_depth_stride, b_row += b_stride) {
      Floats b_values[kVectors];
      CPSEG_UNROLLED_FOR (j, kVectors)
        b_values[j] = keep_in_register(load_floats(b_row + j * b_vector_stride));
      CPSEG_UNROLLED_FOR (i, kTileRows) {
        const Floats a_value = splat<Floats>(a_rows[i][offset]);
        CPSEG_UNROLLED_FOR (j, kVectors) sums[i][j] = multiply_add(a_value, b_values[j], sums[i][j]);
      }
    }
    const int64_t stride = c_stride;
    const bool is_accumulating = accumulate;
    float* const corner = c + row * stride + column;
    CPSEG_UNROLLED_FOR (i, kTileRows) {
      if (i >= row_count) break;
      CPSEG_UNROLLED_FOR (j, kVectors) {
        float* destination = corner + i * stride + j * kLanes;
        store(destination, is_accumulating ? load_floats(destination) + sums[i][j] : sums[i][j]);
      }
    }
  }
};

}  // namespace cpseg::cpu
