#pragma once

#include <vector>

#include "core/polygons.h"

namespace cpseg::cpu {

// The Douglas-Peucker algorithm for closed rings. The Hausdorff distance between a ring and its result is at
// most `tolerance`.
class RingSimplifier {
 public:
  // Calls `emit(point)` for each kept vertex of `ring` [count], in order. A simple ring keeps at least three
  // vertices that are not collinear.
  template <class Emit>
  void simplify(const Point* ring, int64_t count, double tolerance, Emit emit) {
    const auto get_point = [&](int64_t i) { return ring[i == count ? 0 : i]; };
    // The first chord has length zero, so it is split at the vertex that is farthest from the first.
    chords_.assign(1, {0, count, 0});
    while (!chords_.empty()) {
      const auto [first, last, depth] = chords_.back();
      chords_.pop_back();
      int64_t farthest = first;
      double max_distance = 0;
      for (int64_t i = first + 1; i < last; ++i) {
        const double distance = compute_squared_distance(ring[i], ring[first], get_point(last));
        if (distance <= max_distance) continue;
        max_distance = distance;
        farthest = i;
      }
      if (max_distance <= (depth < 2 ? 0 : tolerance * tolerance)) {
        emit(ring[first]);
        continue;
      }
      // Bisecting bounds the depth, and so the time, on spirals and combs.
      const int64_t split = depth < kMaxGreedyDepth ? farthest : (first + last) / 2;
      chords_.push_back({split, last, depth + 1});
      chords_.push_back({first, split, depth + 1});
    }
  }

 private:
  static constexpr int kMaxGreedyDepth = 32;

  struct Chord {
    int64_t first, last;
    int depth;
  };

  // From `point` to the segment from `a` to `b`.
  static double compute_squared_distance(Point point, Point a, Point b) {
    const Point offset = point - a, direction = b - a;
    const double squared_length = direction.x * direction.x + direction.y * direction.y;
    const double projection = offset.x * direction.x + offset.y * direction.y;
    const double t = squared_length > 0 ? clamp(projection / squared_length, 0.0, 1.0) : 0;
    const double dx = offset.x - t * direction.x, dy = offset.y - t * direction.y;
    return dx * dx + dy * dy;
  }

  std::vector<Chord> chords_;
};

}  // namespace cpseg::cpu
