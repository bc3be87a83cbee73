#include <climits>

#include "cpu/common/simd.h"
#include "cpu/kernels.h"

namespace cpseg::cpu {
namespace {

// Calls `visit(i)` for each i < `count` at which exactly one of a[i] and b[i] is zero. Differences are rare
// in masks, so the loop is memory-bound.
template <class Visit>
CPSEG_INLINE void for_each_difference(const uint8_t* a, const uint8_t* b, int64_t count, Visit visit) {
  constexpr int kBlockBytes = 4 * kVectorBytes;
  const auto compare = [&](int64_t i, uint64_t byte_mask) {
    uint64_t differences =
        (get_nonzero_bitmask(load<Bytes>(a + i)) ^ get_nonzero_bitmask(load<Bytes>(b + i))) & byte_mask;
    for (; differences; differences &= differences - 1) visit(i + __builtin_ctzll(differences));
  };
  int64_t i = 0;
  for (; i + kBlockBytes <= count; i += kBlockBytes) {
    Bytes changed{};
    for (int k = 0; k < kBlockBytes; k += kVectorBytes) {
      __builtin_prefetch(a + i + k + 4096);
      changed |= load<Bytes>(a + i + k) ^ load<Bytes>(b + i + k);
    }
    if (!any(changed)) continue;
    for (int k = 0; k < kBlockBytes; k += kVectorBytes) compare(i + k, ~uint64_t{0});
  }
  for (; i + kVectorBytes <= count; i += kVectorBytes) compare(i, ~uint64_t{0});
  if (i < count && count >= kVectorBytes)
    return compare(count - kVectorBytes, ~uint64_t{0} << (i + kVectorBytes - count));
  for (; i < count; ++i) {
    if (!a[i] != !b[i]) visit(i);
  }
}

// Copies every `step`-th byte. Step 2, as in a mask subsampled to half size, has a vectorized path.
void gather_strided(const uint8_t* __restrict source, int64_t step, int count, uint8_t* __restrict output) {
  if (step == 2) {
    for (int i = 0; i < count; ++i) output[i] = source[2 * i];
  } else {
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i) output[i] = source[i * step];
  }
}

class RleEncoder {
 public:
  void encode(const uint8_t* mask, Size size, int64_t row_stride, int64_t column_stride, Bounds& bounds) {
    if (!size.area()) return;
    if (row_stride == 1) return encode_column_major(mask, size, column_stride, bounds);
    encode_row_major(mask, size, 1, row_stride, column_stride, bounds);
  }

  // Encodes masks with memory layout [H,W,N] in a single pass.
  RleBuffers encode_interleaved(const uint8_t* masks, Size size, int count, int64_t row_stride) {
    Bounds bounds;
    Buffer<int64_t> starts(count + 1);
    encode_row_major(masks, size, count, row_stride, 1, bounds);
    for (int n = 0; n <= count; ++n) starts[n] = n ? cursors_[n * size.width - 1] : 0;
    return {std::move(bounds), std::move(starts)};
  }

 private:
  struct Transition {
    int row, line;  // line = mask * width + column
  };

  // Column-major pixels are already in RLE order.
  static void encode_column_major(const uint8_t* mask, Size size, int64_t column_stride, Bounds& bounds) {
    const bool is_contiguous = column_stride == size.height;
    const int64_t length = is_contiguous ? size.area() : size.height;
    for (int64_t line = 0; line < (is_contiguous ? 1 : size.width); ++line) {
      const uint8_t* pixels = mask + line * column_stride;
      if (bool(pixels[0]) != bounds.size() % 2) bounds.push_back(line * length);
      for_each_difference(pixels + 1, pixels, length - 1,
                          [&](int64_t i) { bounds.push_back(line * length + i + 1); });
    }
    if (bounds.size() % 2) bounds.push_back(size.area());
  }

  // Compares each row with the previous one and sorts the transitions by column, which avoids a transpose. A
  // row holds `mask_count` pixels per column, `step` bytes apart.
  void encode_row_major(const uint8_t* mask, Size size, int mask_count, int64_t row_stride, int64_t step,
                        Bounds& bounds) {
    const int width = size.width, length = width * mask_count;
    const auto get_row = [&](int row, int slot) -> const uint8_t* {
      if (step == 1) return mask + row * row_stride;
      gather_strided(mask + row * row_stride, step, length, row_buffers_[slot].resize(length));
      return row_buffers_[slot].begin();
    };
    const auto add_transition = [&](int row, int i) {
      transitions_.push_back({row, mask_count == 1 ? i : i % mask_count * width + i / mask_count});
    };
    transitions_.clear();
    const uint8_t* previous_row = get_row(0, 0);
    for (int i = 0; i < mask_count; ++i) {
      if (previous_row[i]) add_transition(0, i);
    }
    // In RLE order, a column's first pixel follows the last pixel of the previous column.
    for_each_difference(previous_row + mask_count, get_row(size.height - 1, 1), length - mask_count,
                        [&](int i) { add_transition(0, i + mask_count); });
    for (int row = 1; row < size.height; ++row) {
      const uint8_t* pixels = get_row(row, row % 2);
      for_each_difference(pixels, previous_row, length, [&](int i) { add_transition(row, i); });
      previous_row = pixels;
    }
    for (int i = length - mask_count; i < length; ++i) {
      if (previous_row[i]) add_transition(size.height, i);
    }

    int64_t* cursors = cursors_.resize(length + 1);
    std::fill_n(cursors, length + 1, 0);
    for (const Transition& transition : transitions_) ++cursors[transition.line + 1];
    for (int line = 0; line < length; ++line) cursors[line + 1] += cursors[line];
    int64_t* out = bounds.resize(transitions_.size());
    for (const Transition& transition : transitions_) {
      out[cursors[transition.line]++] =
          int64_t{mask_count == 1 ? transition.line : transition.line % width} * size.height + transition.row;
    }
  }

  Buffer<Transition> transitions_;
  Buffer<int64_t> cursors_;
  Buffer<uint8_t> row_buffers_[2];
};

}  // namespace

RleBuffers encode_rle(const Tensor& masks) {
  const Size size{int(masks.size[1]), int(masks.size[2])};
  const int64_t count = masks.size[0];
  if (count > 1 && size.area() && masks.stride[0] == 1 && masks.stride[2] == count &&
      count * size.width < INT_MAX) {
    return RleEncoder().encode_interleaved(masks.as<uint8_t>(), size, count, masks.stride[1]);
  }
  return build_rle_batch<RleEncoder>(count, compute_grain(1 << 18, size.area()),
                                     [&](int64_t n, RleEncoder& encoder, Bounds& bounds) {
                                       encoder.encode(masks.as<uint8_t>() + n * masks.stride[0], size,
                                                      masks.stride[1], masks.stride[2], bounds);
                                     });
}

}  // namespace cpseg::cpu
