// Converts a band's logits to upsampled probabilities, and backpropagates through that conversion. Gap i is
// the `kUpsample` pixel rows between the centers of cell rows i and i + 1. Half of gaps -1 and h - 1 is out
// of bounds.
#pragma once

#include "cpu/mask_head/bands.h"
#include "cpu/mask_head/odds.h"

namespace cpseg::cpu {

// Loads kLanes integers of `kBytes` bytes each, zero-extended to 32 bits.
template <int kBytes>
CPSEG_INLINE UInts load_widened(const uint8_t* source) {
  if constexpr (kBytes == 4) return load<UInts>(source);
#if defined(__AVX512F__)
  return UInts(kBytes == 2 ? _mm512_maskz_cvtepu16_epi32(-1, load<__m256i>(source))
                           : _mm512_maskz_cvtepu8_epi32(-1, load<__m128i>(source)));
#elif defined(__AVX2__)
  return UInts(kBytes == 2 ? _mm256_cvtepu16_epi32(load<__m128i>(source))
                           : _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(source))));
#else
  UInts words;
  using Integer = std::conditional_t<kBytes == 2, uint16_t, uint8_t>;
  for (int lane = 0; lane < kLanes; ++lane) words[lane] = load<Integer>(source + kBytes * lane);
  return words;
#endif
}

// One pixel of each cell of a vector. Out of bounds, `prob` and `is_set` are 0.
struct PixelVector {
  Floats prob, odds;
  Ints is_set;
};

// Processes one instance over one band.
template <int kUpsample>
class MaskUpsampler {
 public:
  MaskUpsampler(Band& band, Size size, const Tensor& targets, int64_t target)
      : band_(band),
        size_(size),
        targets_(targets),
        target_(targets.as<uint8_t>() + target * targets.stride[0]),
        rows_{band.allocate_scratch((kStrips + 2 * band.strip_rows) * CellRows::compute_pitch(size.width)),
              size.width},
        odds_(rows_.slice_from(kOdds)) {
    std::fill_n(rows_[kOnes], size.width, 1.0f);
  }

  // Runs `network` over the band and calls `body(gap)` for each gap from `start`.
  template <class Network, class Body>
  CPSEG_INLINE void for_each_gap(Network& network, int start, Body body) {
    Floats* const logits = rows_.get_vectors(kStrips);
    int next = maximum(start, 0);
    for (gap_ = start; gap_ < band_.last; ++gap_) {
      for (; next <= get_lower_row(); ++next) {
        const Strip& strip = band_.get_strip(next);
        if (next == strip.first) network.forward(strip, logits);
        odds_.read(next, logits + (next - strip.first) * band_.vector_count);
      }
      for (int subrow = 0; subrow < kUpsample; ++subrow) read_target(subrow);
      body(gap_);
    }
  }

  // Calls `body(x, subcolumn, pixels)` with the current gap's `kUpsample` pixel rows, for the vector of cells
  // that starts at column x.
  template <class Body>
  CPSEG_INLINE void for_each(Body body) const {
    const Floats* odds = odds_.compute_odds(maximum(gap_, 0), get_lower_row());
    const float* in_bounds[kUpsample];
    const uint8_t* target[kUpsample];
    CPSEG_UNROLLED_FOR (subrow, kUpsample) {
      in_bounds[subrow] = rows_[has_row(subrow) ? kOnes : kZeros];
      target[subrow] = get_target_row(subrow);
    }
    for (int x = 0, width = size_.width; x < width; x += kLanes) {
      Floats numerator[kUpsample];
      UInts bytes[kUpsample];
      CPSEG_UNROLLED_FOR (subrow, kUpsample) {
        numerator[subrow] = load_floats(in_bounds[subrow] + x);
        bytes[subrow] = load_widened<kUpsample>(target[subrow] + kUpsample * x);
      }
      CPSEG_UNROLLED_FOR (subcolumn, kUpsample) {
        PixelVector pixels[kUpsample];
        CPSEG_UNROLLED_FOR (subrow, kUpsample) {
          const Ints byte = Ints(subcolumn < 3 ? bytes[subrow] & 0xffu << 8 * subcolumn
                                               : bytes[subrow] >> 24);  // never negative
          pixels[subrow] = {numerator[subrow] / (1 + *odds), *odds, byte > 0};
          ++odds;
        }
        body(x, subcolumn, pixels);
      }
    }
  }

  // Distributes `compute_gradient(pixel)`, the gradient of the pixel logits, to the cell rows above and below
  // the gap. This completes the upper row and initializes the lower one. At the map's border, the in-bounds
  // row receives the full gradient.
  template <class ComputeGradient>
  CPSEG_INLINE void add_gradient(ComputeGradient compute_gradient) const {
    const CellRows upper = get_gradient_rows(gap_), lower = get_gradient_rows(gap_ + 1);
    float lower_weight[kUpsample];
    CPSEG_UNROLLED_FOR (subrow, kUpsample)
      lower_weight[subrow] = gap_ < 0                 ? 1
                             : gap_ < get_lower_row() ? get_lower_row_weight<kUpsample>(subrow)
                                                      : 0;
    for_each([=](int x, int subcolumn, const PixelVector* pixels) {
      Floats above = load_floats(upper[subcolumn] + x), below{};
      CPSEG_UNROLLED_FOR (subrow, kUpsample) {
        const Floats grad = compute_gradient(pixels[subrow]);
        above = multiply_add(1 - lower_weight[subrow], grad, above);
        below = multiply_add(lower_weight[subrow], grad, below);
      }
      store(upper[subcolumn] + x, above);
      store(lower[subcolumn] + x, below);
    });
  }

  // Reduces the completed row's gradient from pixels to cells. Returns the gradient of the strip's logits,
  // which is valid up to that row.
  CPSEG_INLINE const Floats* compute_cell_gradient(const Strip& strip) const {
    Floats* const strip_gradient = rows_.get_vectors(kStrips + band_.strip_rows);
    Floats* cells = strip_gradient + (gap_ - strip.first) * band_.vector_count;
    const CellRows pixels = get_gradient_rows(gap_);
    const float* in_bounds = rows_[kOnes];
    const int width = size_.width;
    // Mirror padding redirects the gradient of out-of-bounds cells to the edge cells.
    CPSEG_UNROLLED_FOR (subcolumn, kUpsample) {
      pixels[subcolumn][-1] = pixels[kUpsample - 1 - subcolumn][0];
      pixels[subcolumn][width] = pixels[kUpsample - 1 - subcolumn][width - 1];
    }
    for (int x = 0; x < width; x += kLanes) {
      Floats sum{};
      CPSEG_UNROLLED_FOR (subcolumn, kUpsample) {
        sum = multiply_add(1 - get_neighbor_weight<kUpsample>(subcolumn), load_floats(pixels[subcolumn] + x),
                           sum);
        if (kUpsample > 1)
          sum = multiply_add(get_neighbor_weight<kUpsample>(subcolumn),
                             load_floats(pixels[subcolumn] + x - get_neighbor_offset<kUpsample>(subcolumn)),
                             sum);
      }
      *cells++ = sum * load_floats(in_bounds + x);
    }
    return strip_gradient;
  }

 private:
  // Row offsets in `rows_`. kStrips starts a strip's logits, followed by their gradient.
  enum {
    kZeros,
    kOnes,
    kTarget,
    kGradient = kTarget + kUpsample,
    kOdds = kGradient + 2 * kUpsample,
    kStrips = kOdds + MaskOdds<kUpsample>::kRowCount
  };

  CPSEG_INLINE int get_lower_row() const { return minimum(gap_ + (kUpsample > 1), size_.height - 1); }
  CPSEG_INLINE int get_pixel_row(int subrow) const { return kUpsample * gap_ + kUpsample / 2 + subrow; }
  CPSEG_INLINE bool has_row(int subrow) const {
    return 0 <= get_pixel_row(subrow) && get_pixel_row(subrow) < kUpsample * size_.height;
  }
  CPSEG_INLINE uint8_t* get_target_row(int subrow) const {
    return reinterpret_cast<uint8_t*>(rows_[has_row(subrow) ? kTarget + subrow : kZeros]);
  }
  // The gradient of cell row `i`, with one row per subcolumn.
  CPSEG_INLINE CellRows get_gradient_rows(int i) const {
    return rows_.slice_from(kGradient + (i & 1) * kUpsample);
  }

  // Copies one target row. The padding of the destination remains zero.
  CPSEG_INLINE void read_target(int subrow) const {
    if (!has_row(subrow)) return;
    const uint8_t* source = target_ + get_pixel_row(subrow) * targets_.stride[1];
    uint8_t* output = get_target_row(subrow);
    const int64_t step = targets_.stride[2], width = kUpsample * size_.width;
    if (step == 1) return void(memcpy(output, source, width));
    for (int64_t x = 0; x < width; ++x) output[x] = source[x * step];
  }

  Band& band_;
  const Size size_;
  const Tensor& targets_;
  const uint8_t* const target_;
  const CellRows rows_;
  MaskOdds<kUpsample> odds_;
  int gap_;
};

}  // namespace cpseg::cpu
