// Edge aggregation and peak detection for one heatmap. Aggregation is a recurrence along each line of the
// map, so each lane processes one line: a column, or a row after an in-register transpose.
#pragma once

#include "cpu/common/simd.h"
#include "cpu/common/topk.h"

namespace cpseg::cpu {

// Maps NaN and negative values to 0. The upper bound keeps sums finite.
template <class Real>
CPSEG_INLINE Real clamp_heat(Real heat) {
  return clamp(heat, Real{}, splat<Real>(1e30f));
}

// Orders peaks by score, in [0, 1], and then by lowest flat index.
struct PeakKey {
  static constexpr uint64_t kIndexMask = (uint64_t{1} << 33) - 1;

  static uint64_t encode(float score, int64_t index) {
    return uint64_t{bit_cast<uint32_t>(score)} << 33 | (kIndexMask - index);
  }
  static float score(uint64_t key) { return bit_cast<float>(uint32_t(key >> 33)); }
  static int64_t index(uint64_t key) { return kIndexMask - (key & kIndexMask); }
};

class PeakFinder {
 public:
  PeakFinder(Size size, int64_t row_stride, bool along_x, float aggregation, float threshold)
      : size_(size),
        row_stride_(row_stride),
        along_x_(along_x),
        length_(along_x ? size.width : size.height),
        line_count_(along_x ? size.height : size.width),
        strip_count_(ceil_div(line_count_, kLanes)),
        aggregation_(aggregation),
        threshold_(threshold),
        heat_(length_ + kLanes),
        before_(length_),
        after_(length_),
        sums_(int64_t{strip_count_ + 1} * (length_ + 2)),
        may_have_peak_(strip_count_) {}

  // Pushes the peaks of `map`, whose first cell has flat index `first`, to `top_peaks`. Maps must be passed
  // in ascending index order. `next_map` is only prefetched.
  template <class T>
  void find_peaks(const T* map, const T* next_map, int64_t first, TopK<uint64_t>& top_peaks) {
    // A peak whose score equals the cutoff's loses the tie, because its index is higher.
    const float min_score =
        top_peaks.cutoff() ? std::nextafter(PeakKey::score(top_peaks.cutoff()), 2.0f) : threshold_;
    if (min_score > 1) return;
    for (int strip = 0; strip < strip_count_; ++strip) {
      along_x_ ? read_rows(map, strip * kLanes) : read_columns(map, strip * kLanes);
      may_have_peak_[strip] =
          any(accumulate_monotonic_sums(next_map + int64_t{strip} * length_ * kLanes) >= min_score);
      if (may_have_peak_[strip]) store_sums(get_sums(strip));
    }
    bool found = false;
    for (int strip = 0; strip < strip_count_; ++strip)
      if (may_have_peak_[strip]) found |= push_peaks(strip, min_score, first, top_peaks);
    if (found) top_peaks.prune();
  }

 private:
  // Returns zeros for a strip that is out of bounds or below `min_score`: neither can suppress a peak.
  Floats* get_sums(int strip) {
    const bool is_active = 0 <= strip && strip < strip_count_ && may_have_peak_[strip];
    return &sums_[int64_t{is_active ? strip + 1 : 0} * (length_ + 2) + 1];
  }

  template <class T>
  static CPSEG_INLINE Floats load_heat(const T* source, int count) {
    return clamp_heat(count >= kLanes ? load_floats(source) : load_floats(source, count));
  }

  template <class T>
  void read_columns(const T* map, int x) {
    Floats* heat = heat_.data();
    for (int y = 0, count = size_.width - x; y < length_; ++y)
      heat[y] = load_heat(map + y * row_stride_ + x, count);
  }

  template <class T>
  void read_rows(const T* map, int y) {
    const int rows = size_.height - y, width = size_.width;
    Floats* heat = heat_.data();
    for (int x = 0; x < width; x += kLanes) {
      Floats block[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        block[i] = i < rows ? load_heat(map + (y + i) * row_stride_ + x, width - x) : Floats{};
      transpose(block);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) heat[x + i] = block[i];
    }
  }

  // Computes each cell's monotonic sums in both directions, interleaved to hide latency. Returns an upper
  // bound on each line's aggregated values.
  template <class T>
  Floats accumulate_monotonic_sums(const T* prefetch_address) {
    struct MonotonicSum {
      Floats total{}, previous{}, max_total{};

      Floats step(Floats heat) {
        total = previous <= heat ? previous + total : Floats{};
        previous = heat;
        max_total = maximum(max_total, total);
        return total;
      }
    };
    MonotonicSum forward, backward;
    const Floats* heat = heat_.data();
    Floats *before = before_.data(), *after = after_.data(), max_heat{};
    for (int i = 0, j = length_ - 1; j >= 0; ++i, --j) {
      __builtin_prefetch(prefetch_address + i * kLanes, 0, 2);
      max_heat = maximum(max_heat, heat[i]);
      before[i] = forward.step(heat[i]);
      after[j] = backward.step(heat[j]);
    }
    return aggregate(max_heat, forward.max_total, backward.max_total);
  }

  CPSEG_INLINE Floats aggregate(Floats heat, Floats before, Floats after) const {
    return heat + aggregation_ * (before + after);
  }

  void store_sums(Floats* __restrict sums) const {
    for (int i = 0; i < length_; ++i) sums[i] = aggregate(heat_[i], before_[i], after_[i]);
  }

  bool push_peaks(int strip, float min_score, int64_t first, TopK<uint64_t>& top_peaks) {
    const Floats *sums = get_sums(strip), *lower = get_sums(strip - 1), *higher = get_sums(strip + 1);
    const auto max_of_three = [](const Floats* center) {
      return maximum(maximum(center[-1], center[0]), center[1]);
    };
    const Ints in_bounds = get_lane_indices() < line_count_ - strip * kLanes;
    bool found = false;
    for (int i = 0; i < length_; ++i) {
      if (!any(sums[i] >= min_score)) continue;
      const Floats line_max = max_of_three(sums + i);
      const Floats neighbor_max =
          maximum(__builtin_shuffle(max_of_three(lower + i), line_max, get_lane_indices() + (kLanes - 1)),
                  __builtin_shuffle(line_max, max_of_three(higher + i), get_lane_indices() + 1));
      const Ints is_peak =
          in_bounds & (sums[i] >= maximum(maximum(line_max, neighbor_max), splat<Floats>(min_score)));
      for (uint64_t bits = to_bitmask(is_peak); bits; bits &= bits - 1) {
        const int lane = __builtin_ctzll(bits), line = strip * kLanes + lane;
        const int64_t cell = along_x_ ? int64_t{line} * size_.width + i : int64_t{i} * size_.width + line;
        top_peaks.push(PeakKey::encode(minimum(sums[i][lane], 1.0f), first + cell));
        min_score = maximum(min_score, PeakKey::score(top_peaks.cutoff()));
        found = true;
      }
    }
    return found;
  }

  static CPSEG_INLINE void transpose(Floats (&block)[kLanes]) {
    const Ints low = (get_lane_indices() >> 1) + (get_lane_indices() & 1) * kLanes, high = low + kLanes / 2;
#pragma GCC unroll 4
    for (int round = 1; round < kLanes; round *= 2) {
      Floats shuffled[kLanes];
#pragma GCC unroll 8
      for (int i = 0; i < kLanes / 2; ++i) {
        shuffled[2 * i] = __builtin_shuffle(block[i], block[i + kLanes / 2], low);
        shuffled[2 * i + 1] = __builtin_shuffle(block[i], block[i + kLanes / 2], high);
      }
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) block[i] = shuffled[i];
    }
  }

  const Size size_;
  const int64_t row_stride_;
  const bool along_x_;
  const int length_, line_count_, strip_count_;  // a strip is kLanes lines
  const float aggregation_, threshold_;
  std::vector<Floats> heat_, before_, after_, sums_;
  std::vector<bool> may_have_peak_;  // indexed by strip
};

}  // namespace cpseg::cpu
