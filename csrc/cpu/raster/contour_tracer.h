#pragma once

#include <numeric>

#include "core/polygons.h"
#include "core/tensor.h"
#include "cpu/raster/rle.h"

namespace cpseg::cpu {

// Builder for the tensors of a `Polygons`.
struct PolygonBatch {
  Buffer<double> coordinates;
  Buffer<int64_t> part_starts, instance_starts;
  Buffer<bool> holes;

  PolygonBatch() {
    part_starts.push_back(0);
    instance_starts.push_back(0);
  }

  void add_point(double x, double y) {
    coordinates.push_back(x);
    coordinates.push_back(y);
  }
  void end_part(bool is_hole) {
    part_starts.push_back(coordinates.size() / 2);
    holes.push_back(is_hole);
  }
  void end_instance() { instance_starts.push_back(holes.size()); }

  // Adds one single-part instance per row of `contours` [N,K,2].
  void add_contours(const Tensor& contours) {
    const int64_t *size = contours.size, *stride = contours.stride;
    coordinates.reserve_additional(2 * size[0] * size[1]);
    visit_floats(contours, [&](const auto* data) {
      for (int64_t n = 0; n < size[0]; ++n) {
        for (int64_t k = 0, offset = n * stride[0]; k < size[1]; ++k, offset += stride[1])
          add_point(to_float(data[offset]), to_float(data[offset + stride[2]]));
        end_part(false);
        end_instance();
      }
    });
  }

  Polygons view() const {
    return {reinterpret_cast<const Point*>(coordinates.begin()),
            part_starts.begin(),
            instance_starts.begin(),
            holes.begin(),
            instance_starts.size() - 1,
            holes.size(),
            coordinates.size() / 2};
  }
};

// Converts runs to outlines along pixel boundaries, which the fill rule converts back to the same runs.
//
// The top of each span is a unit edge directed right, and its bottom a unit edge directed left. Along the
// boundary between two columns, incoming and outgoing edges form consecutive pairs, so one merge links them.
class ContourTracer {
 public:
  // Diagonally adjacent pixels are never joined, so an outline may touch itself at a vertex.
  void trace(RleMask mask, int height, PolygonBatch& batch) {
    collect_edges(mask, height);
    components_.clear();
    for_each_column_pair([&](auto... range) { link_columns(range...); });
    for (int64_t first = 0; first < edges_.size(); ++first) emit_part(first, batch);
    batch.end_instance();
  }

  // Emits the exterior ring of each 4-connected component, followed by its holes. No ring touches itself, so
  // the components form a valid multipolygon in the sense of the OGC Simple Features standard.
  void trace_simple_rings(RleMask mask, int height, PolygonBatch& batch) {
    collect_edges(mask, height);
    const int64_t span_count = edges_.size() / 2;
    components_.resize(span_count);
    std::iota(components_.begin(), components_.end(), 0);
    for_each_column_pair([&](auto... range) { merge_components(range...); });
    for (int64_t span = 0; span < span_count; ++span) components_[span] = components_[components_[span]];
    for_each_column_pair([&](auto... range) { link_columns(range...); });

    // Each component's spans form a linked list in ascending order, which starts at its root.
    std::fill_n(next_spans_.resize(span_count), span_count, -1);
    for (int64_t span = span_count - 1; span >= 0; --span) {
      if (components_[span] != span) next_spans_[span] = std::exchange(next_spans_[components_[span]], span);
    }
    for (int64_t root = 0; root < span_count; ++root) {
      if (components_[root] != root) continue;
      for (int64_t span = root; span >= 0; span = next_spans_[span]) {
        emit_part(2 * span, batch);
        emit_part(2 * span + 1, batch);
      }
    }
    batch.end_instance();
  }

 private:
  struct HorizontalEdge {
    int column, row;  // edges at even indices are span tops
  };

  void collect_edges(RleMask mask, int height) {
    edges_.clear();
    for_each_span(mask, height, [&](Span span) {
      edges_.push_back({span.column, span.top});
      edges_.push_back({span.column, span.bottom});
    });
    next_.resize(edges_.size());
  }

  // Calls `visit(left, middle, end)` for each column boundary that has the edges [left, middle) on its left
  // and [middle, end) on its right. Either range may be empty.
  template <class Visit>
  void for_each_column_pair(Visit visit) {
    const int64_t count = edges_.size();
    int64_t previous = 0;  // first edge of the previous column
    for (int64_t begin = 0, end = 0; begin < count; previous = begin, begin = end) {
      while (end < count && edges_[end].column == edges_[begin].column) ++end;
      if (edges_[previous].column + 1 != edges_[begin].column) {
        visit(previous, begin, begin);
        previous = begin;
      }
      visit(previous, begin, end);
    }
    visit(previous, count, count);
  }

  // Union-find with path halving. A component's root is its first span.
  int64_t find_root(int64_t span) {
    while (components_[span] != span) span = components_[span] = components_[components_[span]];
    return span;
  }

  // Merges the components of spans in adjacent columns that have a row in common.
  void merge_components(int64_t left, int64_t middle, int64_t end) {
    for (int64_t right = middle; left < middle && right < end;) {
      const int left_bottom = edges_[left + 1].row, right_bottom = edges_[right + 1].row;
      if (edges_[left].row < right_bottom && edges_[right].row < left_bottom) {
        const int64_t a = find_root(left / 2), b = find_root(right / 2);
        components_[maximum(a, b)] = minimum(a, b);
      }
      (left_bottom < right_bottom ? left : right) += 2;
    }
  }

  // Links the edges [left, middle) of one column to the edges [middle, end) of the next.
  void link_columns(int64_t left, int64_t middle, int64_t end) {
    int64_t right = middle;
    // On a tie the bottom edge comes first, which separates diagonally adjacent pixels. Within one component
    // the top edge does, which separates the two background pixels instead.
    const auto pop = [&] {
      if (left == middle || right == end) return left == middle ? right++ : left++;
      const int order = edges_[left].row - edges_[right].row;
      if (order != 0) return order < 0 ? left++ : right++;
      const bool is_one_component = components_.size() && components_[left / 2] == components_[right / 2];
      return (left % 2 == 1) != is_one_component ? left++ : right++;
    };
    while (left < middle || right < end) {
      const int64_t a = pop(), b = pop();
      const bool a_is_incoming = (a < middle) == (a % 2 == 0);
      next_[a_is_incoming ? a : b] = a_is_incoming ? b : a;
    }
  }

  // `first` is the topmost edge in the outline's leftmost column. It is a span bottom if the outline is a
  // hole. Does nothing if the outline was already emitted.
  void emit_part(int64_t first, PolygonBatch& batch) {
    if (next_[first] < 0) return;
    for (int64_t current = first; next_[current] >= 0;) {
      const int64_t successor = std::exchange(next_[current], -1);
      const int x = edges_[current].column + (current % 2 == 0);
      if (edges_[current].row != edges_[successor].row) {
        batch.add_point(x, edges_[current].row);
        batch.add_point(x, edges_[successor].row);
      }
      current = successor;
    }
    batch.end_part(first % 2);
  }

  Buffer<HorizontalEdge> edges_;
  Buffer<int64_t> next_;                     // for each edge
  Buffer<int64_t> components_, next_spans_;  // for each span; used by trace_simple_rings() only
};

}  // namespace cpseg::cpu
