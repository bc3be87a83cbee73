#pragma once

#include <algorithm>
#include <vector>

#include "core/assignment.h"

namespace cpseg::cpu {

struct Positive {
  int64_t location, instance;
};

// Assigns the locations of one image. Each instance visits only the cells near its centroid. The image's
// labels hold the intermediate assignment, so no other buffer has the size of the pyramid.
class LocationAssigner {
 public:
  struct InstanceState {
    int64_t instance, label;
    bool is_crowd;
    InstanceGeometry geometry;
    int64_t positive_count;  // number of locations assigned to the instance
  };

  // `states` are sorted by instance index and have non-empty boxes. `labels` is [L].
  LocationAssigner(const Pyramid& pyramid, std::vector<InstanceState>& states, int64_t* labels)
      : pyramid_(pyramid), states_(states), assigned_(labels) {}

  // Writes the labels and returns the positives, sorted by location.
  std::vector<Positive> assign(double radius, bool ensure_positive) {
    std::fill_n(assigned_, pyramid_.location_count, kBackground);
    const int64_t count = states_.size();
    for (int64_t state_index = 0; state_index < count; ++state_index)
      states_[state_index].is_crowd ? mark_ignored(states_[state_index].geometry.box)
                                    : assign_candidates(state_index, radius);
    for (int64_t state_index = 0; ensure_positive && state_index < count; ++state_index) {
      if (!states_[state_index].is_crowd && !states_[state_index].positive_count &&
          !assign_nearest_available(state_index))
        break;
    }
    std::sort(positive_locations_.begin(), positive_locations_.end());
    std::vector<Positive> positives;
    positives.reserve(positive_locations_.size());
    for (const int64_t location : positive_locations_) {
      const InstanceState& assigned = states_[assigned_[location]];
      positives.push_back({location, assigned.instance});
      assigned_[location] = assigned.label;
    }
    return positives;
  }

 private:
  // Calls `visit(index, location)` for a superset of the level's locations inside `box`.
  template <class Visit>
  static void for_each_cell(const Level& level, const Box& box, Visit visit) {
    const int left = level.floor_to_cell(box.x0, level.columns),
              right = level.floor_to_cell(box.x1, level.columns);
    for (int row = level.floor_to_cell(box.y0, level.rows), last = level.floor_to_cell(box.y1, level.rows);
         row <= last; ++row) {
      for (int column = left; column <= right; ++column)
        visit(level.index(row, column), level.location(row, column));
    }
  }

  static Box make_window(Point point, double radius) {
    return {point.x - radius, point.y - radius, point.x + radius, point.y + radius};
  }

  void assign_location(int64_t location, int64_t state_index) {
    int64_t& assigned = assigned_[location];
    if (assigned < 0) {
      positive_locations_.push_back(location);
    } else {
      --states_[assigned].positive_count;
    }
    assigned = state_index;
    ++states_[state_index].positive_count;
  }

  void assign_candidates(int64_t state_index, double radius) {
    const InstanceGeometry& geometry = states_[state_index].geometry;
    const Box& box = geometry.box;
    const double longer_side = maximum(box.width(), box.height());
    for (int level_index = 0; level_index < pyramid_.level_count; ++level_index) {
      const Level& level = pyramid_.levels[level_index];
      if (!level.may_match_size(longer_side)) continue;
      const Box sampling_box = make_window(geometry.center, radius * level.stride);
      const Box window{maximum(sampling_box.x0, box.x0), maximum(sampling_box.y0, box.y0),
                       minimum(sampling_box.x1, box.x1), minimum(sampling_box.y1, box.y1)};
      for_each_cell(level, window, [&](int64_t location, Point point) {
        if (!geometry.is_positive_candidate(point, level, radius)) return;
        const int64_t assigned = assigned_[location];
        if (assigned < 0 || box.area() < states_[assigned].geometry.box.area())
          assign_location(location, state_index);
      });
    }
  }

  void mark_ignored(const Box& box) {
    for (int level_index = 0; level_index < pyramid_.level_count; ++level_index) {
      for_each_cell(pyramid_.levels[level_index], box, [&](int64_t location, Point point) {
        if (assigned_[location] < 0 && is_strictly_inside(box, point)) assigned_[location] = kIgnored;
      });
    }
  }

  // Doubles the search window until its best location is nearer than any location outside it. Returns false
  // if no location is available.
  bool assign_nearest_available(int64_t state_index) {
    const InstanceGeometry& geometry = states_[state_index].geometry;
    const Level& level = pyramid_.levels[0];
    const Point first = level.location(0, 0), last = level.location(level.rows - 1, level.columns - 1);
    const Point start{clamp(geometry.center.x, first.x, last.x), clamp(geometry.center.y, first.y, last.y)};
    for (double radius = level.stride;; radius *= 2) {
      int64_t best = -1;
      double min_distance = HUGE_VAL;
      for_each_cell(level, make_window(start, radius), [&](int64_t location, Point point) {
        const double squared_distance = geometry.squared_distance(point);
        if (assigned_[location] < 0 && squared_distance < min_distance) {
          best = location;
          min_distance = squared_distance;
        }
      });
      if (min_distance < geometry.squared_distance(start) + radius * radius ||
          radius > maximum(last.x, last.y)) {
        if (best >= 0) assign_location(best, state_index);
        return best >= 0;
      }
    }
  }

  const Pyramid& pyramid_;
  std::vector<InstanceState>& states_;
  int64_t* assigned_;  // [L]: an index into states_, or a negative label
  std::vector<int64_t> positive_locations_;
};

}  // namespace cpseg::cpu
