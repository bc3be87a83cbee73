// Upsamples rows of logits by `kUpsample` and converts them to odds, (1 - p) / p. Each lane is one cell and
// iterates over the pixels of that cell, so no shuffles are needed.
#pragma once

#include "cpu/common/simd_math.h"

namespace cpseg::cpu {

// Horizontal interpolation for pixel `subcolumn` of a cell: the weight and the offset of the neighboring
// cell.
template <int kUpsample>
constexpr float get_neighbor_weight(int subcolumn) {
  return (subcolumn < kUpsample / 2 ? 1 : -1) * (0.5f - (subcolumn + 0.5f) / kUpsample);
}

template <int kUpsample>
constexpr int get_neighbor_offset(int subcolumn) {
  return subcolumn < kUpsample / 2 ? -1 : 1;
}

// Vertical interpolation for pixel row `subrow` between two rows of cells: the weight of the lower row.
template <int kUpsample>
constexpr float get_lower_row_weight(int subrow) {
  return kUpsample > 1 ? (subrow + 0.5f) / kUpsample : 0;
}

// Zero-initialized rows of `width` cells. Each row has one padding cell on both sides, and capacity for a
// multiple of kExpBatchSize vectors.
struct CellRows {
  static constexpr int kExpBatchSize = 4;  // vectors per call of exp2_lanes

  Floats* data;
  int width;

  static int compute_pitch(int width) { return ceil_div(width, kExpBatchSize * kLanes) * kExpBatchSize + 1; }
  CPSEG_INLINE Floats* get_vectors(int row) const { return data + row * compute_pitch(width) + 1; }
  CPSEG_INLINE float* operator[](int row) const { return reinterpret_cast<float*>(get_vectors(row)); }
  CPSEG_INLINE CellRows slice_from(int row) const { return {data + row * compute_pitch(width), width}; }
};

// Holds two adjacent rows of cells, as the base-2 exponents of their odds.
template <int kUpsample>
class MaskOdds {
  enum { kExponents, kRoots = kExponents + 2, kOdds = kRoots + 2 };

 public:
  static constexpr int kRowCount = kOdds + kUpsample * kUpsample;

  explicit MaskOdds(CellRows rows) : rows_(rows), vector_count_(ceil_div(rows.width, kLanes)) {}

  // Loads row `i` into the slot of row `i - 2`. The padding cells replicate the edge cells.
  CPSEG_INLINE void read(int i, const Floats* logits) {
    const int slot = i % 2, width = rows_.width;
    Floats *exponents = rows_.get_vectors(kExponents + slot), max_magnitude{};
    for (int v = 0, vectors = vector_count_; v < vectors; ++v) {
      exponents[v] = -kLog2E * logits[v];
      max_magnitude = maximum(abs_lanes(exponents[v]), max_magnitude);
    }
    has_roots_[slot] = kUpsample == 2 && !any(max_magnitude > kMaxExponentForRoots);
    if (has_roots_[slot]) exp2_row(exponents, vector_count_, 1.0f / 16, rows_.get_vectors(kRoots + slot));
    for (float* row : {rows_[kExponents + slot], rows_[kRoots + slot]}) {
      row[-1] = row[0];
      row[width] = row[width - 1];
    }
  }

  // Returns the odds between two rows, with layout [vector of cells, subcolumn, subrow]. Values are finite or
  // NaN.
  CPSEG_INLINE const Floats* compute_odds(int above, int below) const {
    Floats* odds = rows_.get_vectors(kOdds);
    if (kUpsample == 2 && has_roots_[above % 2] && has_roots_[below % 2]) {
      multiply_roots(rows_[kRoots + above % 2], rows_[kRoots + below % 2], odds);
    } else {
      interpolate_exponents(rows_[kExponents + above % 2], rows_[kExponents + below % 2], odds);
      exp2_row(odds, kUpsample * kUpsample * vector_count_, 1, odds);
    }
    return odds;
  }

 private:
  // Up to this exponent the product of any four roots is a normal float, so a longer product overflows only
  // where p is saturated.
  static constexpr float kMaxExponentForRoots = 500;

  static CPSEG_INLINE void exp2_row(const Floats* exponents, int count, float scale, Floats* output) {
    for (int j = 0; j < count; j += CellRows::kExpBatchSize) {
      Floats x[CellRows::kExpBatchSize];
      CPSEG_UNROLLED_FOR (k, CellRows::kExpBatchSize) x[k] = scale * exponents[j + k];
      exp2_lanes(x);
      CPSEG_UNROLLED_FOR (k, CellRows::kExpBatchSize) output[j + k] = x[k];
    }
  }

  CPSEG_INLINE void interpolate_exponents(const float* upper, const float* lower, Floats* output) const {
    const auto lerp = [](Floats a, Floats b, float weight) {
      return kUpsample > 1 ? multiply_add(weight, b - a, a) : a;
    };
    for (int x = 0, width = rows_.width; x < width; x += kLanes) {
      CPSEG_UNROLLED_FOR (subcolumn, kUpsample) {
        const auto interpolate_x = [=](const float* exponents) {
          return lerp(load_floats(exponents + x),
                      load_floats(exponents + x + get_neighbor_offset<kUpsample>(subcolumn)),
                      get_neighbor_weight<kUpsample>(subcolumn));
        };
        const Floats top = interpolate_x(upper), bottom = interpolate_x(lower);
        CPSEG_UNROLLED_FOR (subrow, kUpsample)
          *output++ = lerp(top, bottom, get_lower_row_weight<kUpsample>(subrow));
      }
    }
  }

  // For kUpsample = 2 the bilinear weights are 9/16, 3/16, 3/16 and 1/16, so a pixel's odds are a product of
  // the 16th roots of the cells' odds. This needs one exponential per cell instead of four.
  CPSEG_INLINE void multiply_roots(const float* upper, const float* lower, Floats* output) const {
    for (int x = 0, width = rows_.width; x < width; x += kLanes) {
      Floats factors[2][2];  // [subcolumn, upper or lower]
      CPSEG_UNROLLED_FOR (subrow, 2) {
        const float* roots = (subrow ? lower : upper) + x;
        const Floats root = load_floats(roots), cube = root * root * root;
        CPSEG_UNROLLED_FOR (subcolumn, 2)
          factors[subcolumn][subrow] = cube * load_floats(roots + get_neighbor_offset<2>(subcolumn));
      }
      CPSEG_UNROLLED_FOR (subcolumn, 2)
        CPSEG_UNROLLED_FOR (subrow, 2)
          *output++ =
              minimum(splat<Floats>(0x1p126f), factors[subcolumn][0] * factors[subcolumn][1] *
                                                   factors[subcolumn][subrow] * factors[subcolumn][subrow]);
    }
  }

  const CellRows rows_;
  const int vector_count_;
  bool has_roots_[2] = {};
};

}  // namespace cpseg::cpu
