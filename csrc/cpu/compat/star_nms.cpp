// Greedy NMS of star-convex polygons. Each candidate is compared only with nearby kept polygons, in
// descending order of an overlap bound. Most candidates need one intersection, and only kept polygons are
// stored.
#include <stdexcept>
#include <vector>

#include "cpu/common/nms.h"
#include "cpu/compat/rounded_sweep.h"
#include "cpu/kernels.h"

namespace cpseg::cpu {
namespace {

struct StarPolygon {
  LatticePolygon polygon;
  Point center;
  float radius;
};

// The candidate pixels of a distance map, sorted by descending score.
class Candidates {
 public:
  Candidates(const Tensor& distances, const Tensor& order, Size grid)
      : distances_(distances),
        order_(order.as<int64_t>()),
        grid_(grid),
        ray_count_(distances.size[2]),
        directions_(ray_directions(ray_count_)),
        radii_(order.size[0]) {
    parallel_for(count(), compute_grain(1 << 16, ray_count_), [&](int64_t n) {
      const float* distances = get_distances(n);
      float radius = 0, nonfinite_sum = 0;
#pragma omp simd reduction(max : radius) reduction(+ : nonfinite_sum)
      for (int k = 0; k < ray_count_; ++k) {
        radius = maximum(radius, distances[k]);
        nonfinite_sum += distances[k] - distances[k];
      }
      if (nonfinite_sum != 0)
        throw std::invalid_argument("dist must be finite in float32 where prob > prob_thresh");
      radii_[n] = radius;
    });
  }

  int64_t count() const { return radii_.size(); }
  Point extent() const {
    return {double(distances_.size[1]) * grid_.width, double(distances_.size[0]) * grid_.height};
  }
  float compute_max_radius() const { return *std::max_element(radii_.begin(), radii_.end()); }

  float estimate_median_radius() const {
    Buffer<float> sample;
    for (int64_t n = 0; n < count(); n += 1 + count() / 256) sample.push_back(radii_[n]);
    std::nth_element(sample.begin(), &sample[sample.size() / 2], sample.end());
    return sample[sample.size() / 2];
  }

  // As in StarDist, vertices are computed in float32 and truncated to integers.
  void read(int64_t n, StarPolygon& star) const {
    const int64_t width = distances_.size[1];
    const float y = order_[n] / width * grid_.height, x = order_[n] % width * grid_.width;
    const float *distances = get_distances(n), *directions = directions_.begin();
    __builtin_prefetch(get_distances(minimum(n + 2, count() - 1)));
    star.center = {x, y};
    star.radius = radii_[n];
    star.polygon.assign(ray_count_, [&](int k, double& vertex_x, double& vertex_y) {
      vertex_y =
          int(clamp(y + distances[k] * directions[2 * k], -kMaxLatticeCoordinate, kMaxLatticeCoordinate));
      vertex_x =
          int(clamp(x + distances[k] * directions[2 * k + 1], -kMaxLatticeCoordinate, kMaxLatticeCoordinate));
    });
  }

 private:
  const float* get_distances(int64_t n) const { return distances_.as<float>() + order_[n] * ray_count_; }

  const Tensor& distances_;
  const int64_t* order_;
  Size grid_;
  int ray_count_;
  Buffer<float> directions_, radii_;
};

class Suppressor {
 public:
  struct Scratch {
    struct OverlapCandidate {
      float upper_bound;  // of the overlap, from the boxes
      const LatticePolygon* polygon;
    };
    StarPolygon star;
    Buffer<OverlapCandidate> overlaps;
    RoundedSweep sweep;
  };

  Suppressor(const Candidates& candidates, float threshold, bool by_radius)
      : candidates_(candidates),
        threshold_(threshold),

        max_radius_(by_radius ? candidates.compute_max_radius() : HUGE_VALF),
        box_grid_(candidates.extent(), candidates.count(),
                  maximum(2.0 * candidates.estimate_median_radius(), 4.0)) {}

  // Loads candidate n into `scratch.star`. Returns true if no kept polygon with index >= `first` suppresses
  // it.
  bool survives(int64_t n, int64_t first, Scratch& scratch) const {
    const StarPolygon& candidate = scratch.star;
    Buffer<Scratch::OverlapCandidate>& overlaps = scratch.overlaps;
    candidates_.read(n, scratch.star);
    overlaps.clear();
    box_grid_.any_intersecting(
        candidate.polygon.box(), first, [&](int64_t kept_index, const Box& intersection) {
          const StarPolygon& other = kept_[kept_index];
          const float upper_bound = compute_overlap(other.polygon, candidate.polygon, intersection.area());
          if (upper_bound > threshold_ && is_within_search_radius(other, candidate))
            overlaps.push_back({upper_bound, &other.polygon});
          return false;
        });
    const auto compare_bounds = [](auto& a, auto& b) { return a.upper_bound < b.upper_bound; };
    for (auto* next = overlaps.begin(); next != overlaps.end(); ++next) {
      std::swap(*next, *std::max_element(next, overlaps.end(), compare_bounds));
      if (suppresses(*next->polygon, candidate.polygon, scratch.sweep)) return false;
    }
    return true;
  }

  void keep(StarPolygon&& star) {
    box_grid_.add(star.polygon.box(), kept_.size());
    kept_.push_back(std::move(star));
  }

 private:
  static float compute_overlap(const LatticePolygon& a, const LatticePolygon& b, double intersection) {
    return intersection / (minimum(a.area(), b.area()) + 1e-10);
  }

  // The exact area is much faster to compute, and decides every pair except those within StarDist's rounding
  // error of the threshold.
  bool suppresses(const LatticePolygon& kept, const LatticePolygon& other, RoundedSweep& sweep) const {
    const double exact = compute_intersection_area(kept, other);
    const double error_bound =
        minimum(kept.length(), other.length()) / 20 + maximum(kept.longest_edge(), other.longest_edge()) / 2;
    if (compute_overlap(kept, other, exact - error_bound) > threshold_) return true;
    return compute_overlap(kept, other, exact + error_bound) > threshold_ &&
           compute_overlap(kept, other, sweep.compute_intersection_area(kept, other)) > threshold_;
  }

  // The search radius of StarDist's k-d tree. Truncated polygons outside it may still overlap slightly, but
  // StarDist does not compare them.
  bool is_within_search_radius(const StarPolygon& kept, const StarPolygon& other) const {
    const Point offset = kept.center - other.center;
    return float(offset.x * offset.x + offset.y * offset.y) <
           (max_radius_ + kept.radius) * (max_radius_ + kept.radius);
  }

  const Candidates& candidates_;
  float threshold_, max_radius_;
  BoxGrid box_grid_;
  std::vector<StarPolygon> kept_;
};

}  // namespace

Buffer<int64_t> star_nms(const Tensor& distances, const Tensor& order, Size grid, float threshold,
                         bool by_radius) {
  using Scratch = Suppressor::Scratch;
  if (!order.size[0]) return {};
  const Candidates candidates(distances, order, grid);
  Suppressor suppressor(candidates, threshold, by_radius);
  Buffer<int64_t> kept;
  run_greedy_nms<Scratch>(
      order, 32, kept,
      [&](int64_t n, int64_t first, Scratch& scratch) { return suppressor.survives(n, first, scratch); },
      [&](int64_t, Scratch& scratch) { suppressor.keep(std::move(scratch.star)); });
  return kept;
}

}  // namespace cpseg::cpu
