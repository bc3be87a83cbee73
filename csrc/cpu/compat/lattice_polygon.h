// Polygons with integer vertices, and the exact area of their intersection.
//
// The area is a shoelace sum over the sections of each outline that lie inside the other, so it depends only
// on the edge crossings, in any order. Coordinates are bounded by kMaxLatticeCoordinate, which makes every
// orientation test exact in float64. Degenerate cases are resolved by symbolic perturbation: the second
// polygon is translated by (e, e^2) for an infinitesimal e.
#pragma once

#include "core/polygons.h"
#include "cpu/common/buffer.h"
#include "cpu/common/simd.h"

namespace cpseg::cpu {

constexpr float kMaxLatticeCoordinate = 1 << 24;

class LatticePolygon {
 public:
  // `get_vertex(k, x, y)` writes vertex k, for k < `count`. The last block is padded with zero-length edges.
  template <class GetVertex>
  void assign(int count, GetVertex get_vertex) {
    boxes_.resize(ceil_div(count, kDoubleLanes));
    const int edge_count = edge_count_ = boxes_.size() * kDoubleLanes;
    values_.resize(kFieldCount * (edge_count + 1));
    double *x = get_field(kX), *y = get_field(kY), *dx = get_field(kDx), *dy = get_field(kDy),
           *tie_break = get_field(kTieBreak);
    double *term = get_field(kTerm), *prefix_sum = get_field(kPrefixSum), length = 0, longest = 0, sum = 0;
#pragma omp simd
    for (int k = 0; k < count; ++k) get_vertex(k, x[k], y[k]);
    for (int k = count; k <= edge_count; ++k) {
      x[k] = x[0];
      y[k] = y[0];
    }
#pragma omp simd reduction(+ : length) reduction(max : longest)
    for (int k = 0; k < edge_count; ++k) {
      dx[k] = x[k + 1] - x[k];
      dy[k] = y[k + 1] - y[k];
      term[k] = x[k] * dy[k] - y[k] * dx[k];
      tie_break[k] = clamp(dy[k] * (4 * kMaxLatticeCoordinate) - dx[k], -0.5, 0.5);
      const double edge_length = maximum(std::abs(dx[k]), std::abs(dy[k]));
      length += edge_length;
      longest = maximum(longest, edge_length);
    }
    box_ = {};
    for (int block = 0, k = 0; k < edge_count; ++block) {
      Box box;
      for (int lane = 0; lane < kDoubleLanes; ++lane, ++k) {
        prefix_sum[k] = sum;
        sum += term[k];
        box.add({x[k], y[k]});
      }
      box.add({x[k], y[k]});
      boxes_[block] = box;
      box_.add({box.x0, box.y0});
      box_.add({box.x1, box.y1});
    }
    length_ = length;
    longest_ = longest;
    shoelace_sum_ = sum;
  }

  int size() const { return edge_count_; }
  Point point(int k) const { return {get_field(kX)[k], get_field(kY)[k]}; }
  const Box& box() const { return box_; }
  double area() const { return std::abs(shoelace_sum_) / 2; }
  double length() const { return length_; }  // perimeter in the Chebyshev metric
  double longest_edge() const { return longest_; }

  // Each point is weighted by the product of its two winding numbers.
  friend double compute_intersection_area(const LatticePolygon& a, const LatticePolygon& b) {
    Doubles twice_area = a.shoelace_sum_ * b.compute_winding(a.point(0), 1) +
                         b.shoelace_sum_ * a.compute_winding(b.point(0), -1);
    for (int j = 0; j < b.edge_count_; j += kDoubleLanes) {
      const Edge<Doubles> f = b.get_edge<Doubles>(j);
      for (int block = 0; block < a.boxes_.size(); ++block) {
        if (!boxes_intersect(a.boxes_[block], b.boxes_[j / kDoubleLanes])) continue;
        for (int n = 0; n < kDoubleLanes; ++n)
          twice_area += compute_crossing_terms(a.get_edge<double>(block * kDoubleLanes + n), f);
      }
    }
    double total = 0;
    for (int lane = 0; lane < kDoubleLanes; ++lane) total += twice_area[lane];
    return std::abs(total) / 2;
  }

 private:
  enum Field { kX, kY, kDx, kDy, kTieBreak, kTerm, kPrefixSum, kFieldCount };

  // One edge, or a vector of them.
  template <class Real>
  struct Edge {
    Real x, y, dx, dy;
    Real tie_break;         // +-1/2: result of a tied orientation test, for an edge of the second polygon
    Real term, prefix_sum;  // the edge's shoelace term, and the sum of all preceding terms

    // Positive on the edge's inner side.
    template <class Other>
    CPSEG_INLINE auto compute_side(Other px, Other py) const {
      return dx * (py - y) - dy * (px - x);
    }
  };

  double* get_field(Field name) const { return values_.begin() + int64_t{name} * (edge_count_ + 1); }

  template <class Real>
  CPSEG_INLINE Edge<Real> get_edge(int k) const {
    const auto load_field = [&](Field name) { return load<Real>(get_field(name) + k); };
    return {load_field(kX),        load_field(kY),    load_field(kDx),       load_field(kDy),
            load_field(kTieBreak), load_field(kTerm), load_field(kPrefixSum)};
  }

  // The sum of the lanes is the winding number around `p`. `perturbation` is 1 if `p` belongs to the second
  // polygon, and -1 if it belongs to the first.
  Doubles compute_winding(Point p, double perturbation) const {
    Doubles winding{};
    for (int k = 0; k < edge_count_; k += kDoubleLanes) {
      const Edge<Doubles> e = get_edge<Doubles>(k);
      const Doubles height = e.y - p.y + perturbation / 2,
                    side = e.compute_side(p.x, p.y) + perturbation * e.tie_break;
      const Doubles direction = side * e.dy > 0 ? e.tie_break + e.tie_break : Doubles{};
      winding += height * (height + e.dy) < 0 ? direction : Doubles{};
    }
    return winding;
  }

  // At a crossing, one outline enters the other polygon and the other outline exits. The crossing contributes
  // the difference of their shoelace sums up to that point.
  static CPSEG_INLINE Doubles compute_crossing_terms(const Edge<double>& e, const Edge<Doubles>& f) {
    const Doubles cross = e.dx * f.dy - e.dy * f.dx, side_f = e.compute_side(f.x, f.y),
                  side_e = f.compute_side(e.x, e.y);
    const Doubles perturbed_f = side_f - e.tie_break, perturbed_e = side_e + f.tie_break;
    const Doubles numerator = (e.prefix_sum - f.prefix_sum) * cross + side_e * e.term + side_f * f.term;
    return maximum(perturbed_f * (perturbed_f + cross), perturbed_e * (perturbed_e - cross)) < 0
               ? numerator / maximum(cross, -cross)
               : Doubles{};
  }

  Buffer<double> values_;  // [kFieldCount,edge_count+1]
  Buffer<Box> boxes_;      // one for each block of kDoubleLanes edges
  Box box_;
  double length_ = 0, longest_ = 0, shoelace_sum_ = 0;
  int edge_count_ = 0;
};

}  // namespace cpseg::cpu
