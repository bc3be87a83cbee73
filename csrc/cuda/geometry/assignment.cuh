// Assigns each pyramid location to an instance. Until the targets are encoded, the labels [B,L] hold the
// assignment: a negative label, an instance index n, or N + n for a location that `ensure_positive` has
// assigned to instance n.
#pragma once

#include "cuda/geometry/outline.cuh"
#include "cuda/geometry/positive_set.cuh"

namespace cpseg::cuda {

constexpr int kInstancesPerBlock = 4;

struct InstanceState {
  InstanceGeometry geometry;
  bool is_valid, is_crowd, has_positive;
};

struct Assignment {
  Pyramid pyramid;
  double radius;
  int64_t instance_count;      // N
  const int64_t* image_index;  // [N]
  InstanceState* states;       // [N]
  int64_t* assigned;           // [B,L]
  PositiveSet positives;
};

// One warp per instance.
static __global__ void __launch_bounds__(kInstancesPerBlock* kWarpSize)
    init_instance_states_kernel(const __grid_constant__ Polygons polygons, const int64_t* labels,
                                const bool* crowd, const __grid_constant__ Assignment assignment) {
  assignment.positives.clear();
  const int64_t n = get_global_thread_index() / kWarpSize;
  if (n >= assignment.instance_count) return;
  const Outline outline(polygons, n);
  const Box box = outline.compute_box();
  const int64_t image = assignment.image_index[n];
  const bool is_valid =
      !box.empty() && labels[n] >= 0 && image >= 0 && image < assignment.positives.batch_size;
  const Point center = is_valid ? round_centroid(outline.compute_centroid(box)) : Point{0, 0};
  if (get_lane_index() == 0) assignment.states[n] = {{box, center}, is_valid, crowd && crowd[n], false};
}

// Returns false only if the instance cannot affect any location in [first, last].
CPSEG_DEVICE bool may_affect_locations(const InstanceState& state, const Pyramid& pyramid, int64_t first,
                                       int64_t last) {
  const Box& box = state.geometry.box;
  const double longer_side = maximum(box.width(), box.height());
  for (int level_index = pyramid.find_level(first), last_level = pyramid.find_level(last);
       level_index <= last_level; ++level_index) {
    const Level& level = pyramid.levels[level_index];
    const double top = first > level.start ? pyramid.location(first).y : -HUGE_VAL;
    const double bottom = level_index == last_level ? pyramid.location(last).y : HUGE_VAL;
    if (box.y0 < bottom && top < box.y1 && (state.is_crowd || level.may_match_size(longer_side))) return true;
  }
  return false;
}

// One block per chunk of an image's locations. Phase 1: each thread tests one instance for overlap with the
// chunk. Phase 2: each thread assigns its location to the candidate with the smallest box area; ties go to
// the lowest instance index.
static __global__ void __launch_bounds__(kChunkSize)
    assign_locations_kernel(const __grid_constant__ Assignment assignment) {
  __shared__ uint32_t candidate_bits[kWordsPerChunk];

  const Pyramid& pyramid = assignment.pyramid;
  const int64_t image = blockIdx.x / assignment.positives.chunk_count,
                first = blockIdx.x % assignment.positives.chunk_count * kChunkSize;
  const int64_t last = minimum(first + kChunkSize, pyramid.location_count) - 1,
                location = minimum(first + threadIdx.x, last);
  const Level& level = pyramid.levels[pyramid.find_level(location)];
  const Point point = pyramid.location(location);

  int64_t assigned_instance = kBackground;
  double min_area = HUGE_VAL;
  for (int64_t base = 0; base < assignment.instance_count; base += kChunkSize) {
    const int64_t tested_instance = base + threadIdx.x;
    const uint32_t candidates = ballot(
        tested_instance < assignment.instance_count && assignment.image_index[tested_instance] == image &&
        assignment.states[tested_instance].is_valid &&
        may_affect_locations(assignment.states[tested_instance], pyramid, first, last));
    if (get_lane_index() == 0) candidate_bits[get_warp_index()] = candidates;
    __syncthreads();
    for (int word = 0; word < kWordsPerChunk; ++word) {
      for (uint32_t bits = candidate_bits[word]; bits; bits &= bits - 1) {
        const int64_t n = base + word * kWarpSize + find_lowest_bit(bits);
        const InstanceGeometry geometry = assignment.states[n].geometry;
        if (assignment.states[n].is_crowd) {
          if (assigned_instance < 0 && is_strictly_inside(geometry.box, point)) assigned_instance = kIgnored;
        } else if (geometry.is_positive_candidate(point, level, assignment.radius) &&
                   geometry.box.area() < min_area) {
          assigned_instance = n;
          min_area = geometry.box.area();
        }
      }
    }
    __syncthreads();
  }

  const bool in_bounds = first + threadIdx.x <= last;
  if (in_bounds) assignment.assigned[image * pyramid.location_count + location] = assigned_instance;
  if (in_bounds && assigned_instance >= 0) assignment.states[assigned_instance].has_positive = true;
  assignment.positives.set_chunk(in_bounds && assigned_instance >= 0);
}

// Assignment entries compared as unsigned integers, where the lower value wins: n < N + n < negative labels.
using Priority = unsigned long long;

// Warp collective. Returns the location of `level` nearest to the center whose entry exceeds `priority`, or
// -1. The search window doubles until its best location is nearer than any location outside it.
CPSEG_DEVICE int64_t find_nearest_available(const InstanceGeometry& geometry, const Level& level,
                                            const volatile Priority* priorities, Priority priority) {
  const Point first = level.location(0, 0), last = level.location(level.rows - 1, level.columns - 1);
  const Point start{clamp(geometry.center.x, first.x, last.x), clamp(geometry.center.y, first.y, last.y)};
  for (double window_radius = level.stride;; window_radius *= 2) {
    const int left = level.floor_to_cell(start.x - window_radius, level.columns);
    const int top = level.floor_to_cell(start.y - window_radius, level.rows);
    const int64_t columns = level.floor_to_cell(start.x + window_radius, level.columns) + 1 - left;
    const int64_t cell_count = (level.floor_to_cell(start.y + window_radius, level.rows) + 1 - top) * columns;
    int64_t best = INT64_MAX;
    double lane_min_distance = HUGE_VAL;
    for (int64_t cell = get_lane_index(); cell < cell_count; cell += kWarpSize) {
      const int row = top + int(cell / columns), column = left + int(cell % columns);
      const double squared_distance = geometry.squared_distance(level.location(row, column));
      if (priorities[level.index(row, column)] > priority && squared_distance < lane_min_distance) {
        best = level.index(row, column);
        lane_min_distance = squared_distance;
      }
    }
    const double min_distance = warp_reduce(lane_min_distance, MinOp());
    if (min_distance < geometry.squared_distance(start) + window_radius * window_radius ||
        window_radius > maximum(last.x, last.y)) {
      return min_distance < HUGE_VAL
                 ? warp_reduce(lane_min_distance == min_distance ? best : INT64_MAX, MinOp())
                 : -1;
    }
  }
}

// Implements `ensure_positive`, with one warp per instance. The definition is serial: instances select
// locations in index order. Deferred acceptance gives the same result in any order: a location goes to the
// lowest index that requests it, and the warp that displaces an instance continues with that instance.
static __global__ void __launch_bounds__(kInstancesPerBlock* kWarpSize)
    assign_unmatched_kernel(const __grid_constant__ Assignment assignment) {
  int64_t n = get_global_thread_index() / kWarpSize;
  if (n >= assignment.instance_count || !assignment.states[n].is_valid || assignment.states[n].is_crowd ||
      assignment.states[n].has_positive)
    return;
  const int64_t image = assignment.image_index[n];
  Priority* const priorities =
      reinterpret_cast<Priority*>(assignment.assigned + image * assignment.pyramid.location_count);
  for (;;) {
    const Priority priority = assignment.instance_count + n;
    const int64_t location = find_nearest_available(assignment.states[n].geometry,
                                                    assignment.pyramid.levels[0], priorities, priority);
    if (location < 0) return;
    const Priority previous =
        broadcast_from_lane(get_lane_index() == 0 ? atomicMin(priorities + location, priority) : 0, 0);
    if (int64_t(previous) < 0) {
      if (get_lane_index() == 0) assignment.positives.insert(image, location);
      return;
    }
    if (previous > priority) n = int64_t(previous) - assignment.instance_count;
  }
}

}  // namespace cpseg::cuda
