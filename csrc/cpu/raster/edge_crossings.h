#pragma once

#include "core/fill_rule.h"
#include "cpu/common/simd.h"
#include "cpu/raster/rle.h"

namespace cpseg::cpu {

// Converts one instance's outline to runs, in time and memory proportional to its edge crossings: counts the
// crossings per column, scatters them into one bucket per column, and sorts each bucket.
class ScanConverter {
 public:
  void convert(const Polygons& polygons, int64_t instance, Size size, Bounds& bounds) {
    const int64_t first_part = polygons.instance_starts[instance];
    const int64_t part_count = polygons.instance_starts[instance + 1] - first_part;
    part_starts_ = polygons.part_starts + first_part;
    if (!load_vertices(polygons.points + part_starts_[0], part_starts_[part_count] - part_starts_[0], size))
      return;
    const int64_t crossing_count = compute_bucket_offsets(part_count);
    fill_buckets(part_count, crossing_count, size.height);
    bounds.reserve_additional(crossing_count);
    if (part_count == 1 && !polygons.holes[first_part]) {
      emit_even_odd(size.height, bounds);
    } else {
      emit_union(polygons.holes + first_part, part_count, size.height, bounds);
    }
  }

 private:
  // High 32 bits: the crossing's row. Low 32 bits: its part index.
  using Key = uint64_t;
  static constexpr int kRowShift = 32;

  // Converts the vertices to the subpixel grid. Returns false if the mask is certain to be empty.
  bool load_vertices(const Point* points, int64_t count, Size size) {
    SubpixelPoint* vertices = vertices_.resize(count);
    int* columns = columns_.resize(count);
    int left = size.width, right = 0, top = size.height, bottom = 0, has_nonfinite = 0;
#pragma omp simd reduction(min : left, top) reduction(max : right, bottom) reduction(| : has_nonfinite)
    for (int64_t i = 0; i < count; ++i) {
      const SubpixelPoint vertex = to_subpixel(points[i]);
      const int column = to_pixel(vertex.x, size.width), row = to_pixel(vertex.y, size.height);
      vertices[i].x = vertex.x;
      vertices[i].y = vertex.y;
      columns[i] = column;
      left = minimum(left, column);
      right = maximum(right, column);
      top = minimum(top, row);
      bottom = maximum(bottom, row);
      has_nonfinite |= !points[i].is_finite();
    }
    left_ = left;
    width_ = right - left;
    return !has_nonfinite && left < right && top < bottom;
  }

  // Calls `visit(part, from, to, first, last)` for each edge with crossings in columns [first, last),
  // relative to `left_`.
  template <class Visit>
  CPSEG_INLINE void for_each_edge(int64_t part_count, Visit visit) const {
    const int* columns = columns_.begin();
    const int left = left_;
    for (int64_t part = 0; part < part_count; ++part) {
      const int64_t begin = part_starts_[part] - part_starts_[0],
                    end = part_starts_[part + 1] - part_starts_[0];
      for (int64_t from = end - 1, to = begin; to < end; from = to++) {
        const int a = columns[from] - left, b = columns[to] - left;
        if (a != b) visit(part, from, to, minimum(a, b), maximum(a, b));
      }
    }
  }

  // Sets each column's cursor to the start of its bucket, and returns the total number of crossings.
  int64_t compute_bucket_offsets(int64_t part_count) {
    int64_t* cursors = cursors_.resize(width_ + 1);
    std::fill_n(cursors, width_ + 1, 0);
    for_each_edge(part_count, [&](int64_t, int64_t, int64_t, int first, int last) {
      ++cursors[first];
      --cursors[last];
    });
    int64_t column_crossings = 0, total = 0;
    for (int column = 0, width = width_; column < width; ++column) {
      column_crossings += cursors[column];
      cursors[column] = total;
      total += column_crossings;
    }
    return total;
  }

  // Leaves each cursor at the end of its bucket.
  void fill_buckets(int64_t part_count, int64_t crossing_count, int height) {
    Key* __restrict keys = keys_.resize(crossing_count);
    int64_t* __restrict cursors = cursors_.begin();
    for_each_edge(part_count, [&](int64_t part, int64_t from, int64_t to, int first, int last) {
      const Edge edge(vertices_[from], vertices_[to]);
      for (int column = first; column < last; column += kLanes) {
        int rows[kLanes];
        const int start = left_ + column;
        if (edge.is_steep) {
#pragma omp simd
          for (int lane = 0; lane < kLanes; ++lane) rows[lane] = edge.compute_steep_row(start + lane, height);
        } else {
#pragma omp simd
          for (int lane = 0; lane < kLanes; ++lane)
            rows[lane] = edge.compute_shallow_row(start + lane, height);
        }
#pragma GCC unroll 1
        for (int lane = 0, count = minimum(kLanes, last - column); lane < count; ++lane) {
          keys[cursors[column + lane]++] = Key(rows[lane]) << kRowShift | part;
        }
      }
    });
  }

  // Branch-free insertion sort for the typical small bucket.
  static CPSEG_INLINE void sort(Key* begin, Key* end) {
    if (end - begin > 24) return std::sort(begin, end);
    for (Key* next = begin + 1; next < end; ++next) {
      Key inserted = *next;
      for (Key* key = begin; key < next; ++key) {
        const Key current = *key;
        *key = minimum(current, inserted);
        inserted = maximum(current, inserted);
      }
      *next = inserted;
    }
  }

  void emit_even_odd(int height, Bounds& bounds) {
    int64_t* out = bounds.end();
    int64_t base = int64_t{left_} * height;
    int64_t last = -1;
    const auto emit = [&](Key top, Key bottom) {
      if (top == bottom) return;
      const int64_t from = base + (top >> kRowShift);
      if (from == last) {
        out -= 2;
      } else {
        out[0] = from;
      }
      out[1] = last = base + (bottom >> kRowShift);
      out += 2;
    };
    Key *const keys = keys_.begin(), *key = keys;
    for (const int64_t *cursor = cursors_.begin(), *stop = cursor + width_; cursor < stop;
         ++cursor, base += height) {
      Key* const end = keys + *cursor;
      if (end - key == 2) {
        emit(minimum(key[0], key[1]), maximum(key[0], key[1]));
        key = end;
      } else {
        sort(key, end);
        for (; key < end; key += 2) emit(key[0], key[1]);
      }
    }
    bounds.set_end(out);
  }

  // A pixel is set where more parts than holes contain it.
  void emit_union(const bool* holes, int64_t part_count, int height, Bounds& bounds) {
    int* winding_deltas =
        winding_deltas_.resize(part_count);  // change of `winding` at each part's next crossing
    for (int64_t part = 0; part < part_count; ++part) winding_deltas[part] = holes[part] ? -1 : 1;
    int64_t *out = bounds.end(), winding = 0;
    Key* key = keys_.begin();
    for (int column = 0; column < width_; ++column) {
      Key* const end = keys_.begin() + cursors_[column];
      const int64_t base = int64_t{left_ + column} * height;
      for (sort(key, end); key < end; ++key) {
        int& delta = winding_deltas[uint32_t(*key)];
        if ((winding > 0) != (winding + delta > 0))
          out = toggle_bound(bounds.begin(), out, base + (*key >> kRowShift));
        winding += delta;
        delta = -delta;
      }
    }
    bounds.set_end(out);
  }

  const int64_t* part_starts_;
  int left_, width_;  // range of the columns that have crossings
  Buffer<SubpixelPoint> vertices_;
  Buffer<int> columns_, winding_deltas_;
  Buffer<int64_t> cursors_;
  Buffer<Key> keys_;
};

}  // namespace cpseg::cpu
