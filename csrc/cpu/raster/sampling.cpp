#include "cpu/raster/sampling.h"

#include "cpu/common/simd.h"

namespace cpseg::cpu {
namespace {

constexpr int kBandRows = 32;  // map rows in a word

// Appends the lanes of `values` at which `mask` is set, and returns the new end. Writes up to kLanes
// elements.
CPSEG_INLINE int* append_selected(Ints mask, Ints values, int* out) {
#if defined(__AVX512F__)
  const __mmask16 bits = to_bitmask(mask);
  store(out, _mm512_maskz_compress_epi32(bits, __m512i(values)));
  return out + __builtin_popcount(bits);
#else
  CPSEG_UNROLLED_FOR (lane, kLanes) {
    *out = values[lane];
    out -= mask[lane];
  }
  return out;
#endif
}

// Removes pairs of equal positions from the sorted `bounds`: they delimit empty runs.
void remove_empty_runs(Bounds& bounds) {
  constexpr int kChunkLength = 16;
  int64_t *out = bounds.begin(), last = -1;
  for (const int64_t* in = out, *end = bounds.end(); in < end;) {
    // Most chunks have no such pair, and are copied without a dependency between elements.
    if (end - in > kChunkLength) {
      int64_t chunk[kChunkLength], has_pair = *in == last;
#pragma omp simd reduction(| : has_pair)
      for (int i = 0; i < kChunkLength; ++i) has_pair |= (chunk[i] = in[i]) == in[i + 1];
      if (!has_pair) {
        memcpy(out, chunk, sizeof(chunk));
        in += kChunkLength;
        out += kChunkLength;
        last = chunk[kChunkLength - 1];
        continue;
      }
    }
    for (const int64_t* stop = in + minimum<int64_t>(kChunkLength, end - in); in < stop; ++in) {
      const int64_t position = *in, cancels = -int64_t{position == last};
      *out = position;
      out += cancels | 1;
      last = position | cancels;
    }
  }
  bounds.set_end(out);
}

}  // namespace

void copy_cells(const Tensor& maps, int64_t channel, PixelBox cells, float* destination, int64_t pitch) {
  const int width = cells.x1 - cells.x0;
  visit_floats(maps, [&](const auto* data) {
    const auto copy_rows = [&](auto step) {
      for (int y = cells.y0; y < cells.y1; ++y, destination += pitch) {
        const auto* row = data + channel * maps.stride[0] + y * maps.stride[1] + cells.x0 * step;
#pragma omp simd
        for (int x = 0; x < width; ++x) destination[x] = to_float(row[x * step]);
      }
    };
    maps.stride[2] == 1 ? copy_rows(std::integral_constant<int64_t, 1>{}) : copy_rows(maps.stride[2]);
  });
}

PixelBox load_window(const Tensor& boxes, int64_t n, Size size) {
  int edges[4];
  for (int i = 0; i < 4; ++i) {
    const double coordinate = load_as_double(boxes, n * boxes.stride[0] + i * boxes.stride[1]);
    if (std::isnan(coordinate)) return {};
    edges[i] = int(clamp<double>(std::ceil(coordinate - 0.5), 0, i % 2 ? size.height : size.width));
  }
  return {edges[0], edges[1], edges[2], edges[3]};
}

void MapSampler::classify_cells(const MapTile& tile, float threshold) {
  const int width = cells_.x1 - cells_.x0, row_count = cells_.y1 - cells_.y0;
  const int band_count = ceil_div(row_count, kBandRows);
  word_pitch_ = ceil_div(width, kLanes) * kLanes;
  intervals_.resize(band_count);
  cell_words_.resize(int64_t{band_count} * word_pitch_);
  std::fill(cell_words_.begin(), cell_words_.end(), 0);
  const int64_t prefetch_offset = maximum(4, 1024 / width) * tile.pitch;
  for (int y = 0; y < row_count; ++y) {
    const float* row = tile.get_pointer(cells_.y0 + y, cells_.x0);
    uint32_t* words = &cell_words_[int64_t{y / kBandRows} * word_pitch_];
    const UInts bit = splat<UInts>(1u << y % kBandRows);
    for_each_vector(width, [&](int x, auto lanes) {
      __builtin_prefetch(row + x + prefetch_offset);
      const UInts word = load<UInts>(words + x);
      store(words + x, clamp_logit(load_floats(row + x, lanes)) > threshold ? word | bit : word);
    });
  }
}

void MapSampler::tabulate_rows(Axis axis, PixelBox window, int map_height) {
  const int row_count = window.y1 - window.y0, cell_row_count = cells_.y1 - cells_.y0, first_cell = cells_.y0;
  int* row_cells = row_cells_.resize(row_count);
  float* weights = row_weights_.resize(row_count);
#pragma omp simd
  for (int row = 0; row < row_count; ++row) {
    const Tap tap = compute_tap(window.y0 + row, axis, map_height);
    row_cells[row] = tap.lower - first_cell;
    weights[row] = tap.weight;
  }
  int* starts = interval_starts_.resize(cell_row_count);
  std::fill_n(starts, cell_row_count, row_count);
  for (int row = row_count - 1; row >= 0; --row) starts[row_cells[row]] = row;
  for (int y = cell_row_count - 2; y >= 0; --y) starts[y] = minimum(starts[y], starts[y + 1]);
}

// Fills intervals_ for the cell columns [first_cell, last_cell]. Returns whether any cell is above the
// threshold.
CPSEG_INLINE bool MapSampler::select_intervals(int first_cell, int last_cell) {
  const uint32_t* words = &cell_words_[first_cell - cells_.x0];
  const int column_count = last_cell - first_cell + 1, band_count = int(intervals_.size());
  uint32_t has_foreground = 0, any_carry = 0, all_carry = 0;
  for (int band = 0; band < band_count; ++band, words += word_pitch_) {
    uint32_t any_above = 0, all_above = ~0u;
    CPSEG_NO_UNROLL
    for (int x = 0; x < column_count; ++x) {
      any_above |= words[x];
      all_above &= words[x];
      asm("" : "+r"(any_above));  // the loop is too short to gain from vectorization
    }
    intervals_[band] = (any_above | any_above << 1 | any_carry) & ~(all_above & (all_above << 1 | all_carry));
    has_foreground |= any_above;
    any_carry = any_above >> (kBandRows - 1);
    all_carry = all_above >> (kBandRows - 1);
  }
  intervals_[0] &= ~1u;
  intervals_[band_count - 1] &= ~0u >> (band_count * kBandRows - (cells_.y1 - cells_.y0));
  return has_foreground;
}

struct MapSampler::Strip {
  Ints is_active;    // the lanes whose columns are in the window
  int64_t position;  // of the first column's first row in the window
  int height, row_count;
  float threshold;
};

// `interpolate_row(y)` returns map row `y` interpolated at the strip's columns. Crossings are found by row,
// and a counting sort by lane puts them in RLE order.
template <class InterpolateRow>
void MapSampler::encode_strip(const Strip& strip, InterpolateRow interpolate_row, Bounds& bounds) {
  const Floats threshold = splat<Floats>(strip.threshold);
  const Ints is_active = strip.is_active, keys = get_lane_indices() * (strip.height * kLanes + 1);
  const int* starts = interval_starts_.begin();
  const float* weights = row_weights_.begin();
  const int band_count = int(intervals_.size()), last_row = cells_.y1 - cells_.y0 - 1;
  int* end = crossings_.begin();
  Ints counts{};
  const auto add_crossings = [&](Ints mask, Ints row) __attribute__((always_inline)) {
    mask &= is_active;
    counts -= mask;
    end = append_selected(mask, keys + row * kLanes, end);
  };

  add_crossings(interpolate_row(0) > threshold, Ints{});
  for (int band = 0; band < band_count; ++band) {
    for (uint32_t intervals = intervals_[band]; intervals; intervals &= intervals - 1) {
      const int y = band * kBandRows + __builtin_ctz(intervals), top = starts[y - 1], bottom = starts[y];
      const Floats upper = interpolate_row(y - 1), lower = interpolate_row(y), delta = lower - upper;
      Ints above_count{};
      for (int row = top; row < bottom; ++row)
        above_count =
            interpolate_delta(upper, delta, weights[row]) > threshold ? above_count + 1 : above_count;
      add_crossings((upper > threshold) ^ (lower > threshold),
                    upper > threshold ? top + above_count : bottom - above_count);
    }
  }
  add_crossings(interpolate_row(last_row) > threshold, splat<Ints>(strip.row_count));

  int64_t *cursors[kLanes], *out = bounds.reserve_additional(end - crossings_.begin());
  for (int lane = 0; lane < kLanes; ++lane) {
    cursors[lane] = out;
    out += counts[lane];
  }
  const int64_t position = strip.position;
  for (const int* crossing = crossings_.begin(); crossing < end; ++crossing) {
    const uint32_t key = *crossing;
    *cursors[key % kLanes]++ = position + key / kLanes;
  }
  bounds.set_end(out);
}

void MapSampler::threshold_tile(const MapTile& tile, Sampling sampling, PixelBox window, int height,
                                Bounds& bounds) {
  cells_ = find_cells(window, sampling, tile.map_size);
  classify_cells(tile, sampling.threshold);
  tabulate_rows(sampling.y, window, tile.map_size.height);
  crossings_.resize(int64_t{cells_.y1 - cells_.y0 + 2} * kLanes);
  bounds.reserve_additional(minimum(4 * (window.x1 - window.x0), 1024));

  for (int left = window.x0; left < window.x1; left += kLanes) {
    int lower_cells[kLanes], upper_cells[kLanes];
    float weights[kLanes];
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) {
      const Tap tap = compute_tap(minimum(left + lane, window.x1 - 1), sampling.x, tile.map_size.width);
      lower_cells[lane] = tap.lower;
      upper_cells[lane] = tap.upper;
      weights[lane] = tap.weight;
    }
    const int first_cell = lower_cells[0], cell_count = upper_cells[kLanes - 1] + 1 - first_cell;
    if (!select_intervals(first_cell, upper_cells[kLanes - 1])) continue;

    const Strip strip{get_lane_indices() < window.x1 - left, int64_t{left} * height + window.y0, height,
                      window.y1 - window.y0, sampling.threshold};
    const Ints lower = load<Ints>(lower_cells) - first_cell, upper = load<Ints>(upper_cells) - first_cell;
    const Floats weight = load<Floats>(weights);
    const auto get_row = [cells = tile.get_pointer(cells_.y0, first_cell), pitch = tile.pitch](int y) {
      return cells + y * pitch;
    };
    // A strip's cells of one map row fit in one vector when upsampling, and in two down to about half size.
    const auto interpolate_one_vector = [=](int y) __attribute__((always_inline)) {
      const Floats cells = clamp_logit(load_floats(get_row(y), cell_count));
      return interpolate(permute(cells, lower), permute(cells, upper), weight);
    };
    const auto interpolate_two_vectors = [=](int y) __attribute__((always_inline)) {
      const Floats a = clamp_logit(load_floats(get_row(y)));
      const Floats b = clamp_logit(load_floats(get_row(y) + kLanes, cell_count - kLanes));
      return interpolate(__builtin_shuffle(a, b, lower), __builtin_shuffle(a, b, upper), weight);
    };
    const auto interpolate_gathered = [=](int y) __attribute__((always_inline)) {
      Floats a, b;
      for (int lane = 0; lane < kLanes; ++lane) {
        a[lane] = get_row(y)[lower[lane]];
        b[lane] = get_row(y)[upper[lane]];
      }
      return interpolate(clamp_logit(a), clamp_logit(b), weight);
    };
    if (kLanes > 4 && cell_count <= kLanes) {  // the portable build has no masked load or variable shuffle
      encode_strip(strip, interpolate_one_vector, bounds);
    } else if (kLanes > 4 && cell_count <= 2 * kLanes) {
      encode_strip(strip, interpolate_two_vectors, bounds);
    } else {
      encode_strip(strip, interpolate_gathered, bounds);
    }
  }
  remove_empty_runs(bounds);
}

void MapSampler::threshold_map(const Tensor& maps, int64_t channel, Sampling sampling, PixelBox window,
                               int height, Bounds& bounds) {
  if (window.empty()) return;
  const Size map_size{int(maps.size[1]), int(maps.size[2])};
  if (maps.dtype == DType::kFloat32 && maps.stride[2] == 1) {
    const MapTile map{maps.as<float>() + channel * maps.stride[0], maps.stride[1], 0, 0, map_size};
    return threshold_tile(map, sampling, window, height, bounds);
  }
  const PixelBox cells = find_cells(window, sampling, map_size);
  const int64_t pitch = cells.x1 - cells.x0;
  copy_cells(maps, channel, cells, converted_cells_.resize(pitch * (cells.y1 - cells.y0)), pitch);
  threshold_tile({converted_cells_.begin(), pitch, cells.y0, cells.x0, map_size}, sampling, window, height,
                 bounds);
}

}  // namespace cpseg::cpu
