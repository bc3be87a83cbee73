// Intersection area of two polygons, with every intermediate point rounded to integers.
//
// StarDist computes overlaps with the Clipper library, whose rounding changes the area by a few pixels and
// decides pairs near the threshold. This scanline sweep (Vatti, 1992) rounds at the same steps but builds no
// output polygon: each edge adds the integral of x dy over the sections where it bounds the intersection.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/compat/lattice_polygon.h"

namespace cpseg::cpu {

class RoundedSweep {
 public:
  // A point is inside a polygon if its winding number is not 0.
  double compute_intersection_area(const LatticePolygon& a, const LatticePolygon& b) {
    edges_.clear();
    starts_.clear();
    active_.clear();
    twice_area_ = 0;
    add_edges(a, 0);
    add_edges(b, 1);
    std::sort(starts_.begin(), starts_.end(),
              [&](int m, int n) { return edges_[m].from.y < edges_[n].from.y; });
    // The sweep runs in the direction of decreasing y.
    const double end = maximum(a.box().y0, b.box().y0);
    for (double y = find_next_row(), previous_y = y; y >= end; previous_y = y, y = find_next_row()) {
      process_crossings(previous_y, y);
      update_active_edges(y);
    }
    return std::abs(twice_area_) / 2;
  }

 private:
  // Horizontal edges contribute nothing to the integral and never become active.
  struct Edge {
    Point from, to;  // in the sweep's direction
    double slope;    // dx / dy
    int polygon_index, winding_delta;
    int next;  // index of the edge that continues from `to`, or -1

    double compute_x(double y) const { return from.x + round_half_away(slope * (y - from.y)); }
  };

  // An edge that intersects the current row at `x`. Since `section_start`, the intersection has been on its
  // right (`side` = 1), on its left (-1), or not adjacent to it (0).
  struct ActiveEdge {
    const Edge* edge;
    double x;
    Point section_start;
    int side;
  };

  static double round_half_away(double value) { return std::trunc(value + std::copysign(0.5, value)); }

  static bool are_collinear(Point a, Point b, Point c) {
    return (b.x - a.x) * (c.y - b.y) == (b.y - a.y) * (c.x - b.x);
  }

  // Stores the non-collinear vertices in `corners_`, and returns a pointer to the first.
  const Point* find_corners(const LatticePolygon& polygon) {
    Point *first = corners_.resize(polygon.size()), *end = first;
    for (int k = 0; k < polygon.size(); ++k) {
      while (end - first > 1 && are_collinear(end[-2], end[-1], polygon.point(k))) --end;
      *end++ = polygon.point(k);
    }
    while (end - first > 2) {  // remove collinear vertices at the wraparound
      if (are_collinear(end[-2], end[-1], first[0])) {
        --end;
      } else if (are_collinear(end[-1], first[0], first[1])) {
        ++first;
      } else {
        break;
      }
    }
    corners_.set_end(end - first > 2 ? end : first);
    return first;
  }

  void add_edges(const LatticePolygon& polygon, int polygon_index) {
    const Point* corners = find_corners(polygon);
    const int count = corners_.end() - corners, base = edges_.size();
    const auto wrap_index = [&](int k) { return k < 0 ? count - 1 : k < count ? k : 0; };
    for (int k = 0; k < count; ++k) {
      const Point p = corners[k], q = corners[wrap_index(k + 1)];
      const int winding_delta = (p.y > q.y) - (p.y < q.y);
      edges_.push_back({winding_delta > 0 ? p : q, winding_delta > 0 ? q : p,
                        winding_delta ? (q.x - p.x) / (q.y - p.y) : 0, polygon_index, winding_delta, -1});
    }
    for (int k = 0; k < count; ++k) {
      const int winding_delta = edges_[base + k].winding_delta;
      if (!winding_delta) continue;
      if (Edge& previous = edges_[base + wrap_index(k - winding_delta)];
          previous.winding_delta == winding_delta) {
        previous.next = base + k;
      } else {
        starts_.push_back(base + k);
      }
    }
  }

  double find_next_row() const {
    double y = starts_.empty() ? -HUGE_VAL : edges_[starts_.back()].from.y;
    for (const ActiveEdge& active : active_) y = maximum(y, active.edge->to.y);
    return y;
  }

  // Ends, continues and starts the edges that have a vertex on row y.
  void update_active_edges(double y) {
    auto kept = active_.begin();
    for (ActiveEdge active : active_) {
      if (active.edge->to.y == y) {
        end_section(active, active.edge->to);
        if (active.edge->next < 0) continue;
        active.edge = &edges_[active.edge->next];
      }
      *kept++ = active;
    }
    active_.erase(kept, active_.end());
    for (; !starts_.empty() && edges_[starts_.back()].from.y == y; starts_.pop_back()) {
      const Edge& edge = edges_[starts_.back()];
      const auto is_to_the_right = [&](const ActiveEdge& other) {
        if (other.x != edge.from.x) return other.x > edge.from.x;
        const double probe_y = maximum(edge.to.y, other.edge->to.y);
        return other.edge->compute_x(probe_y) > edge.compute_x(probe_y);
      };
      active_.insert(std::find_if(active_.begin(), active_.end(), is_to_the_right),
                     {&edge, edge.from.x, edge.from, 0});
    }
    update_sides([&](const ActiveEdge& active) { return Point{active.x, y}; });
  }

  // Advances to row y. Adjacent edges whose rounded x order has changed are swapped, earliest crossing first.
  void process_crossings(double previous_y, double y) {
    for (ActiveEdge& active : active_) active.x = active.edge->compute_x(y);
    for (;;) {
      Point first{0, -HUGE_VAL};
      size_t right = 0;
      for (size_t n = 1; n < active_.size(); ++n) {
        if (active_[n - 1].x <= active_[n].x) continue;
        const Point point = compute_crossing(*active_[n - 1].edge, *active_[n].edge, previous_y, y);
        if (point.y > first.y) {
          first = point;
          right = n;
        }
      }
      if (!right) return;
      std::swap(active_[right - 1], active_[right]);
      update_sides([&](const ActiveEdge&) { return first; });
    }
  }

  // A crossing that was hidden by rounding in earlier rows is clamped to `previous_y`.
  static Point compute_crossing(const Edge& e, const Edge& f, double previous_y, double y) {
    if (e.slope == f.slope) return {e.compute_x(previous_y), previous_y};
    const auto intercept = [](const Edge& edge) { return edge.from.x - edge.from.y * edge.slope; };
    const Edge& steeper = std::abs(e.slope) < std::abs(f.slope) ? e : f;
    const double exact = (intercept(f) - intercept(e)) / (e.slope - f.slope),
                 row = clamp(round_half_away(exact), y, previous_y);
    return {row == round_half_away(exact) ? round_half_away(steeper.slope * exact + intercept(steeper))
                                          : steeper.compute_x(row),
            row};
  }

  // Recomputes each edge's `side`. If it changes, the edge's section ends at `get_point(edge)`.
  template <class GetPoint>
  void update_sides(GetPoint get_point) {
    int winding[2] = {}, inside = 0;
    for (ActiveEdge& active : active_) {
      winding[active.edge->polygon_index] += active.edge->winding_delta;
      const int side = (winding[0] && winding[1]) - inside;
      inside += side;
      if (side != active.side) {
        end_section(active, get_point(active));
        active.side = side;
      }
    }
  }

  void end_section(ActiveEdge& active, Point point) {
    twice_area_ += active.side * (active.section_start.x + point.x) * (point.y - active.section_start.y);
    active.section_start = point;
  }

  Buffer<Point> corners_;
  Buffer<Edge> edges_;
  std::vector<int> starts_;  // edges without a predecessor, sorted so that back() starts next
  std::vector<ActiveEdge> active_;
  double twice_area_ = 0;
};

}  // namespace cpseg::cpu
