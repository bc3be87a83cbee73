// Conversion between label images and RLEs, in one pass over the pixels.
#include "cpu/common/label_image.h"

#include <numeric>

#include "cpu/common/simd.h"
#include "cpu/conversions.h"

namespace cpseg::cpu {
namespace {

// Maps label values to consecutive indices in order of first appearance. Background has index 0.
class LabelTable {
 public:
  std::vector<uint64_t> values{0};  // by index

  CPSEG_INLINE uint32_t get_or_insert(uint64_t value) {
    const uint32_t slot_index = slots_[find_slot(value)];
    return slot_index ? slot_index - 1 : insert(value);
  }

  LabelTable() { rebuild(); }

 private:
  // Fibonacci hashing with linear probing.
  CPSEG_INLINE uint64_t find_slot(uint64_t value) const {
    uint64_t slot = value * 0x9e3779b97f4a7c15 >> (64 - slot_bits_);
    while (slots_[slot] && values[slots_[slot] - 1] != value) slot = (slot + 1) & (slots_.size() - 1);
    return slot;
  }

  __attribute__((noinline)) uint32_t insert(uint64_t value) {
    values.push_back(value);
    slots_[find_slot(value)] = values.size();
    if (4 * values.size() > slots_.size()) rebuild();
    return values.size() - 1;
  }

  void rebuild() {
    slots_.assign(uint64_t{1} << ++slot_bits_, 0);
    for (uint64_t index = 0; index < values.size(); ++index) slots_[find_slot(values[index])] = index + 1;
  }

  std::vector<uint32_t> slots_;  // index + 1, or 0 if the slot is free
  int slot_bits_ = 7;
};

// A pixel whose label differs from that of its predecessor in column-major order.
template <class T>
struct Transition {
  int row, column;
  T label;
};

// Appends a transition for each column in [first_column, width) at which `pixels[column]` differs from
// `predecessors[column - first_column]`.
template <class T>
void find_transitions(const T* pixels, const T* predecessors, int row, int first_column, int width,
                      Buffer<Transition<T>>& transitions) {
  constexpr int kStep = kVectorBytes / sizeof(T);
  constexpr uint64_t kElementBits = (1 << sizeof(T)) - 1;
  Transition<T>* out = transitions.reserve_additional(width);
  int column = first_column;
  for (; column + kStep <= width; column += kStep, predecessors += kStep) {
    __builtin_prefetch(pixels + column + 4096 / sizeof(T));
    uint64_t differences = get_nonzero_bitmask(load<Bytes>(pixels + column) ^ load<Bytes>(predecessors));
    while (differences) {
      const int lane = __builtin_ctzll(differences) / sizeof(T);
      differences &= ~(kElementBits << lane * sizeof(T));
      *out++ = {row, column + lane, pixels[column + lane]};
    }
  }
  for (; column < width; ++column) {
    if (pixels[column] != *predecessors++) *out++ = {row, column, pixels[column]};
  }
  transitions.set_end(out);
}

// Returns the transitions of each band of rows, in row-major order.
template <class T>
std::vector<Buffer<Transition<T>>> find_band_transitions(const T* pixels, Size size) {
  const int64_t width = size.width, band_height = compute_grain(1 << 19, width);
  std::vector<Buffer<Transition<T>>> bands(size.area() ? ceil_div<int64_t>(size.height, band_height) : 0);
  parallel_for(bands.size(), 1, [&](int64_t band) {
    Buffer<Transition<T>> transitions;
    if (band == 0) {  // a column's first pixel follows the last pixel of the previous column
      if (pixels[0]) transitions.push_back({0, 0, pixels[0]});
      find_transitions(pixels, pixels + (size.height - 1) * width, 0, 1, width, transitions);
    }
    const int end = minimum<int64_t>((band + 1) * band_height, size.height);
    for (int row = maximum<int64_t>(band * band_height, 1); row < end; ++row)
      find_transitions(pixels + row * width, pixels + (row - 1) * width, row, 0, width, transitions);
    bands[band] = std::move(transitions);
  });
  return bands;
}

// Two counting sorts order the transitions by column and then by label, which avoids a transpose.
template <class T>
std::pair<RleBuffers, Buffer<int64_t>> encode_labels(const T* pixels, Size size, bool is_signed) {
  auto bands = find_band_transitions(pixels, size);
  std::vector<int64_t> column_ends(size.width + 1);
  for (const auto& band : bands) {
    for (const Transition<T>& transition : band) ++column_ends[transition.column + 1];
  }
  std::partial_sum(column_ends.begin(), column_ends.end(), column_ends.begin());

  struct RunStart {
    int row;
    uint32_t label_index;
  };
  Buffer<RunStart> run_starts(column_ends.back());
  LabelTable table;
  for (auto& band : bands) {
    for (const Transition<T>& transition : band)
      run_starts[column_ends[transition.column]++] = {transition.row, table.get_or_insert(transition.label)};
    band = {};
  }

  const int64_t count = table.values.size() - 1;
  const auto get_id = [&](uint32_t index) {
    return is_signed ? int64_t{std::make_signed_t<T>(table.values[index])} : int64_t(table.values[index]);
  };
  std::vector<uint32_t> order(count);
  std::iota(order.begin(), order.end(), 1);
  std::sort(order.begin(), order.end(), [&](uint32_t a, uint32_t b) {
    return is_signed ? get_id(a) < get_id(b) : table.values[a] < table.values[b];
  });

  std::vector<int64_t> cursors(count + 1);
  for (const RunStart& run : run_starts) cursors[run.label_index] += 2;
  Buffer<int64_t> ids(count), starts(count + 1);
  starts[0] = 0;
  for (int64_t n = 0; n < count; ++n) {
    ids[n] = get_id(order[n]);
    starts[n + 1] = starts[n] + std::exchange(cursors[order[n]], starts[n]);
  }

  // Background writes to one spare element, which avoids an unpredictable branch.
  Bounds bounds(starts[count] + 1);
  cursors[0] = starts[count];
  const auto add_bound = [&](uint32_t index, int64_t position) {
    bounds[cursors[index]] = position;
    cursors[index] += index != 0;
  };
  uint32_t open_index = 0;
  for (int64_t column = 0, i = 0; column < size.width; ++column) {
    for (; i < column_ends[column]; ++i) {
      const int64_t position = column * size.height + run_starts[i].row;
      add_bound(std::exchange(open_index, run_starts[i].label_index), position);
      add_bound(open_index, position);
    }
  }
  add_bound(open_index, size.area());
  bounds.resize(starts[count]);
  return {RleBuffers{std::move(bounds), std::move(starts)}, std::move(ids)};
}

// Writes the part of `mask` that is not in `covered` to `visible`, and adds `mask` to `covered`, which has
// one bit for each position.
void subtract_covered(RleMask mask, std::vector<uint64_t>& covered, Bounds& visible) {
  visible.clear();
  for (const int64_t* run = mask.begin; run < mask.end; run += 2) {
    for (int64_t base = run[0] & ~int64_t{63}; base < run[1]; base += 64) {
      const uint64_t run_bits = (~uint64_t{0} << maximum<int64_t>(run[0] - base, 0)) &
                                (~uint64_t{0} >> maximum<int64_t>(base + 64 - run[1], 0));
      const uint64_t new_bits = run_bits & ~covered[base / 64];
      covered[base / 64] |= run_bits;
      int64_t* end = visible.reserve_additional(65);
      for (uint64_t edges = new_bits ^ new_bits << 1; edges; edges &= edges - 1)
        end = toggle_bound(visible.begin(), end, base + __builtin_ctzll(edges));
      if (new_bits >> 63) *end++ = base + 64;
      visible.set_end(end);
    }
  }
}

struct LabeledSpan {
  Span span;
  int label;
};

Buffer<LabeledSpan> find_visible_spans(const RLE& rle) {
  Buffer<LabeledSpan> spans;
  spans.reserve_additional(rle.starts[rle.count] / 2);
  std::vector<uint64_t> covered(ceil_div<int64_t>(rle.size.area(), 64));
  Bounds visible;
  for (int64_t n = 0; n < rle.count; ++n) {
    subtract_covered(rle[n], covered, visible);
    for_each_span(visible, rle.size.height, [&](Span span) { spans.push_back({span, int(n + 1)}); });
  }
  return spans;
}

}  // namespace

std::pair<RleBuffers, Buffer<int64_t>> encode_label_image(const Tensor& labels, int itemsize,
                                                          bool is_signed) {
  std::pair<RleBuffers, Buffer<int64_t>> result;
  visit_labels(labels, itemsize, [&](const auto* pixels) {
    result = encode_labels(pixels, {int(labels.size[0]), int(labels.size[1])}, is_signed);
  });
  return result;
}

// Both ends of a span XOR its label into a line buffer, which is copied to each row.
void decode_label_image(const RLE& rle, const Tensor& labels) {
  const Buffer<LabeledSpan> spans = find_visible_spans(rle);
  if (!rle.size.area()) return;
  std::vector<int64_t> row_ends(rle.size.height + 2);
  for (const auto& [span, label] : spans) {
    ++row_ends[span.top + 1];
    ++row_ends[span.bottom + 1];
  }
  std::partial_sum(row_ends.begin(), row_ends.end(), row_ends.begin());
  struct Endpoint {
    int column, label;
  };
  Buffer<Endpoint> endpoints(2 * spans.size());
  for (const auto& [span, label] : spans)
    endpoints[row_ends[span.top]++] = endpoints[row_ends[span.bottom]++] = {span.column, label};

  struct LineBuffer {
    std::vector<int> line;
    int64_t applied_count = 0;
  };
  // A thread's rows ascend. A chunk spans several huge pages, as in compute_dense_grain().
  const int64_t width = rle.size.width;
  parallel_for<LineBuffer>(rle.size.height, compute_grain(1 << 21, width),
                           [&](int64_t row, LineBuffer& buffer) {
                             auto& [line, i] = buffer;
                             line.resize(width);
                             for (; i < row_ends[row]; ++i) line[endpoints[i].column] ^= endpoints[i].label;
                             std::copy(line.begin(), line.end(), labels.as<int>() + row * width);
                           });
}

}  // namespace cpseg::cpu
