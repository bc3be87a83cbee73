// View of one instance of a `Polygons` batch, shared by many threads.
#pragma once

#include "core/polygons.h"
#include "cuda/common/collectives.cuh"

namespace cpseg::cuda {

struct Segment {
  Point from, to;
};

// Warp collective. Returns the bounding box; it is empty if there are no points or a point is not finite.
template <class AnyOutline>
CPSEG_DEVICE Box compute_outline_box(const AnyOutline& outline) {
  Box box;
  bool all_finite = true;
#pragma unroll 2
  for (int64_t i = outline.begin + get_lane_index(); i < outline.end; i += kWarpSize) {
    const Point point = outline.get_point(i);
    all_finite &= point.is_finite();
    box.add(point.clamped());
  }
  if (ballot(!all_finite)) return {};
  return {warp_reduce(box.x0, MinOp()), warp_reduce(box.y0, MinOp()), warp_reduce(box.x1, MaxOp()),
          warp_reduce(box.y1, MaxOp())};
}

// The host cannot validate offsets without synchronizing, so they are clamped here: a corrupt batch yields a
// wrong outline but no out-of-bounds read. An out-of-range instance has no points.
struct Outline {
  using Batch = Polygons;
  static constexpr bool kHasParts = true;

  const Polygons& polygons;
  int64_t first_part = 0, end_part = 0, begin = 0, end = 0;

  CPSEG_DEVICE Outline(const Polygons& batch, int64_t instance) : polygons(batch) {
    if (instance < 0 || instance >= batch.count) return;
    first_part = clamp<int64_t>(batch.instance_starts[instance], 0, batch.part_count);
    end_part = clamp(batch.instance_starts[instance + 1], first_part, batch.part_count);
    begin = clamp<int64_t>(batch.part_starts[first_part], 0, batch.point_count);
    end = clamp(batch.part_starts[end_part], begin, batch.point_count);
  }

  CPSEG_DEVICE int64_t get_part_start(int64_t part) const {
    return clamp(polygons.part_starts[part], begin, end);
  }

  // Returns the edge that ends at point `i`. Advances the cursor `part` to the part that contains `i`.
  CPSEG_DEVICE Segment get_edge(int64_t i, int64_t& part) const {
    while (get_part_start(part + 1) <= i) ++part;
    const int64_t previous = i > get_part_start(part) ? i - 1 : get_part_start(part + 1) - 1;
    return {polygons.points[previous], polygons.points[i]};
  }

  CPSEG_DEVICE Point get_point(int64_t i) const { return polygons.points[i]; }
  CPSEG_DEVICE bool is_hole(int64_t part) const { return polygons.holes[part]; }
  CPSEG_DEVICE Box compute_box() const { return compute_outline_box(*this); }

  // Warp collective. Returns the area centroid. `box` is the result of compute_box() and must not be empty.
  CPSEG_DEVICE Point compute_centroid(const Box& box) const {
    const Point anchor = polygons.points[begin].clamped();
    Moments total;
    Point sum{0, 0};
    for (int64_t part = first_part; part < end_part; ++part) {
      const int64_t first = get_part_start(part), last = get_part_start(part + 1);
      Moments moments;
      for (int64_t i = first + get_lane_index(); i < last; i += kWarpSize) {
        const Point to = polygons.points[i].clamped() - anchor;
        moments.add_edge(polygons.points[(i > first ? i : last) - 1].clamped() - anchor, to);
        sum.x += to.x;
        sum.y += to.y;
      }
      total.add_part({warp_reduce(moments.twice_area, SumOp()), warp_reduce(moments.x, SumOp()),
                      warp_reduce(moments.y, SumOp())},
                     polygons.holes[part]);
    }
    const double point_count = double(end - begin);
    const Point mean{warp_reduce(sum.x, SumOp()) / point_count, warp_reduce(sum.y, SumOp()) / point_count};
    const Point offset = total.centroid(box, mean);
    return {anchor.x + offset.x, anchor.y + offset.y};
  }
};

}  // namespace cpseg::cuda
