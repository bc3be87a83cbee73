// COCO's run lengths ("counts"), as integers and as strings. From the fourth on, a string stores each count
// minus the count two positions earlier. Values are signed, in 5-bit digits, least significant first, with
// continuation bit 32, offset by '0'. The strings are untrusted input and are fully validated.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "cpu/raster/rle.h"

namespace cpseg::cpu {

// Converts counts to bounds and drops empty runs.
class CountsReader {
 public:
  // `max_count` is an upper bound on the number of counts.
  CountsReader(int64_t area, int64_t max_count, Bounds& bounds)
      : area_(area), bounds_(bounds), begin_(bounds.reserve_additional(max_count)), end_(begin_) {}

  CPSEG_INLINE void add(int64_t count) {
    if (uint64_t(count) > uint64_t(area_ - position_)) throw_invalid_count(count, area_);
    position_ += count;
    if (__builtin_expect(count != 0, 1)) {
      *end_++ = position_;
    } else {
      end_ = toggle_bound(begin_, end_, position_);
    }
  }

  CPSEG_INLINE void finish() {
    if (position_ != area_) throw_invalid_total(position_, area_);
    // The last count ends at `area_`, which is a bound only if it closes a foreground run.
    if ((end_ - begin_) % 2) end_ = toggle_bound(begin_, end_, area_);
    bounds_.set_end(end_);
  }

 private:
  [[noreturn]] static __attribute__((noinline)) void throw_invalid_count(int64_t count, int64_t area) {
    throw std::invalid_argument(count < 0
                                    ? "counts contain a negative run length"
                                    : "counts add up to more than height x width = " + std::to_string(area));
  }

  [[noreturn]] static __attribute__((noinline)) void throw_invalid_total(int64_t total, int64_t area) {
    throw std::invalid_argument("counts add up to " + std::to_string(total) +
                                ", not to height x width = " + std::to_string(area));
  }

  const int64_t area_;
  Bounds& bounds_;
  int64_t *const begin_, *end_, position_ = 0;
};

inline void read_counts(const Buffer<int64_t>& counts, int64_t area, Bounds& bounds) {
  CountsReader reader(area, counts.size() + 1, bounds);
  for (const int64_t count : counts) reader.add(count);
  reader.finish();
}

CPSEG_INLINE int64_t read_varint(const char*& cursor, const char* end) {
  uint64_t digit = uint8_t(*cursor++ - '0'), value = digit & 31;
  if (__builtin_expect(digit < 32, 1)) return int64_t(digit ^ 16) - 16;
  int bits = 5;
  for (; digit >= 32; bits += 5) {
    if (digit >= 64) throw std::invalid_argument("counts contain a character outside '0' to 'o'");
    if (cursor == end) throw std::invalid_argument("counts are truncated in the middle of a number");
    if (bits == 60) throw std::invalid_argument("counts contain a number that is too large");
    digit = uint8_t(*cursor++ - '0');
    value |= (digit & 31) << bits;
  }
  return int64_t(value << (64 - bits)) >> (64 - bits);
}

inline void read_counts(std::string_view text, int64_t area, Bounds& bounds) {
  CountsReader reader(area, text.size() + 1, bounds);
  const char *cursor = text.data(), *const end = cursor + text.size();
  if (cursor < end) reader.add(read_varint(cursor, end));
  for (int64_t foreground_length = 0, background_length = 0; cursor < end;) {
    reader.add(foreground_length += read_varint(cursor, end));
    if (cursor < end) reader.add(background_length += read_varint(cursor, end));
  }
  reader.finish();
}

CPSEG_INLINE char* write_varint(int64_t value, char* out) {
  for (; uint64_t(value + 16) >= 32; value >>= 5) *out++ = char('0' + 32 + (value & 31));
  *out = char('0' + (value & 31));
  return out + 1;
}

constexpr int kMaxDigits = 13, kCountsPerChunk = 64;

// Writes the `count` <= kCountsPerChunk values whose runs end at `bounds[0]` and after. Lengths are
// unpredictable, so values of up to four digits are converted with vectors and stored without branches.
CPSEG_INLINE char* write_deltas(const int64_t* bounds, int count, char* out) {
  const auto get_delta = [=](int i) { return bounds[i] - bounds[i - 1] - bounds[i - 2] + bounds[i - 3]; };
  uint32_t characters[kCountsPerChunk], lengths[kCountsPerChunk];
  uint64_t range_bits = 0;
#pragma omp simd reduction(| : range_bits)
  for (int i = 0; i < count; ++i) {
    range_bits |= uint64_t(get_delta(i) + (1 << 19));
    const int value = int(get_delta(i)), magnitude = value ^ value >> 31;
    const uint32_t has_second = magnitude >= 1 << 4, has_third = magnitude >= 1 << 9,
                   has_fourth = magnitude >= 1 << 14;
    const uint32_t bits = value, digits = (bits & 0x1f) | (bits << 3 & 0x1f00) | (bits << 6 & 0x1f0000) |
                                          (bits << 9 & 0x1f000000);
    characters[i] = 0x30303030 + digits + (has_second << 5 | has_third << 13 | has_fourth << 21);
    lengths[i] = 1 + has_second + has_third + has_fourth;
  }
  if (range_bits >> 20 || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__) {
    for (int i = 0; i < count; ++i) out = write_varint(get_delta(i), out);
  } else {
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) {
      memcpy(out, &characters[i], 4);
      out += lengths[i];
    }
  }
  return out;
}

// Appends the counts string of `mask`, identical to pycocotools' output.
inline void write_counts(RleMask mask, int64_t area, Buffer<char>& text) {
  const int64_t* bounds = mask.begin;
  const int64_t bound_count = mask.size(),
                run_count = bound_count + (!bound_count || bounds[bound_count - 1] < area);
  const auto get_run_length = [&](int64_t i) {
    return (i < bound_count ? bounds[i] : area) - (i ? bounds[i - 1] : 0);
  };
  text.reserve_additional(2 * run_count + kCountsPerChunk * kMaxDigits);
  for (int64_t i = 0; i < run_count;) {
    char* out = text.reserve_additional(kCountsPerChunk * kMaxDigits);
    if (i < 3 || i >= bound_count) {
      out = write_varint(get_run_length(i) - (i > 2 ? get_run_length(i - 2) : 0), out);
      ++i;
    } else {
      const int count = int(minimum<int64_t>(kCountsPerChunk, bound_count - i));
      out = write_deltas(bounds + i, count, out);
      i += count;
    }
    text.set_end(out);
  }
}

}  // namespace cpseg::cpu
