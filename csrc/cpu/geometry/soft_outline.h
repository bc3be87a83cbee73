// Soft rasterization of one contour over the cells of its box, and its gradient with respect to the vertices.
#pragma once

#include <algorithm>
#include <vector>

#include "core/polygons.h"
#include "cpu/common/parallel.h"
#include "cpu/common/simd_math.h"

namespace cpseg::cpu {

class SoftOutline {
 public:
  // Loads contour n. Returns false if its mask is empty: a coordinate is not finite, or the box has no area.
  bool load_contour(const Tensor& contours, const Tensor& boxes, int64_t n, Size size, float softness) {
    const int64_t count = contours.size[1];
    const float* box = boxes.as<float>() + 4 * n;
    const float width = box[2] - box[0], height = box[3] - box[1];
    points_ = contours.as<float>() + 2 * count * n;
    size_ = size;
    sharpness_ = 1 / softness;
    scale_x_ = size.width / width;
    scale_y_ = size.height / height;
    if (!(std::isfinite(width + height) && minimum(width, height) >= kMinBoxSize)) return false;
    if (!std::all_of(points_, points_ + 2 * count, [](float v) { return std::isfinite(v); })) return false;

    const auto x = [&](int64_t k) {
      return (clamp(points_[2 * k], -kCoordinateBound, kCoordinateBound) - box[0]) * scale_x_;
    };
    const auto y = [&](int64_t k) {
      return (clamp(points_[2 * k + 1], -kCoordinateBound, kCoordinateBound) - box[1]) * scale_y_;
    };
    edges_.clear();
    saved_tiles_.clear();
    for (int64_t k = 0; k < count; ++k)
      edges_.emplace_back(x(k), y(k), x((k + 1) % count), y((k + 1) % count));
    groups_.resize(ceil_div<int64_t>(count, kLanes));
    for (int64_t k = 0; k < int64_t(groups_.size()) * kLanes; ++k)
      groups_[k / kLanes].set(k % kLanes, edges_[minimum(k, count - 1)]);
    vector_count_ = ceil_div(size.width, kLanes);
    word_count_ = int(ceil_div<int64_t>(count, 64));
    candidate_bits_.resize(int64_t{vector_count_} * word_count_);
    mark_inside();
    return true;
  }

  // Calls `visit(cell, lanes, values)` for each vector of cells. With kSavesTiles, the next `backward` reuses
  // the distances and nearest edges.
  template <bool kSavesTiles = false, class Visit>
  void forward(Visit visit) {
    for_each_tile<kSavesTiles>([&](const Tile& tile, auto lanes) {
      if (kSavesTiles) saved_tiles_.push_back(tile);
      CPSEG_UNROLLED_FOR (row, kTileRows)
        if (tile.top + row < size_.height) visit(get_first_cell(tile, row), lanes, tile.value[row]);
    });
  }

  // `get_gradient(cell, lanes, values)` returns the gradient of the values. Writes the contour's gradient to
  // `grad` [K,2].
  template <class GetGradient>
  void backward(GetGradient get_gradient, float* grad) {
    edge_gradients_.assign(edges_.size(), {});
    const auto accumulate = [&](Tile & tile, auto lanes) __attribute__((always_inline)) {
      CPSEG_UNROLLED_FOR (row, kTileRows) {
        const bool in_bounds = tile.top + row < size_.height;
        if (in_bounds)
          tile.grad_distance[row] *= get_gradient(get_first_cell(tile, row), lanes, tile.value[row]);
        tile.nearest[row] |= get_lane_indices() >= (in_bounds ? int(lanes) : 0);
      }
      accumulate_edge_gradients(tile);
    };
    saved_tiles_.empty() ? for_each_tile<true>(accumulate) : for_each_saved_tile(accumulate);
    std::fill_n(grad, 2 * edges_.size(), 0.0f);
    for (size_t k = 0; k < edges_.size(); ++k) {
      const Edge& edge = edges_[k];
      const auto add = [&](size_t vertex, float u, float n) {
        grad[2 * vertex] -= (u * edge.ux + n * edge.nx) * scale_x_;
        grad[2 * vertex + 1] -= (u * edge.uy + n * edge.ny) * scale_y_;
      };
      const EdgeGradient& gradient = edge_gradients_[k];
      const float u = sum_lanes(gradient.u_at_end), n = sum_lanes(gradient.n_at_end);
      add(k, sum_lanes(gradient.u) - u, sum_lanes(gradient.n) - n);
      add((k + 1) % edges_.size(), u, n);
    }
    for (size_t i = 0; i < 2 * edges_.size(); ++i)
      if (std::fabs(points_[i]) > kCoordinateBound) grad[i] = 0;
  }

 private:
  static constexpr float kCoordinateBound = kMaxCoordinate, kMinBoxSize = 1e-6f;
  static constexpr int kTileRows = 4;  // a tile is one vector wide

  // (ux, uy) is the unit tangent and (nx, ny) the unit normal. along() and across() return a cell center's
  // tangential and normal coordinates relative to the start point (x, y).
  struct Edge {
    float x, y, ux, uy, nx, ny, length, top, bottom;

    Edge(float ax, float ay, float bx, float by)
        : x(ax), y(ay), top(minimum(ay, by)), bottom(maximum(ay, by)) {
      const float dx = bx - ax, dy = by - ay;
      length = std::sqrt(dx * dx + dy * dy);
      ux = length > 0 ? dx / length : 1;
      uy = length > 0 ? dy / length : 0;
      // The normal points left, or up for a horizontal edge, so a center on the line counts as on its
      // negative side.
      const float normal_sign = uy > 0 || (uy == 0 && ux < 0) ? 1 : -1;
      nx = -uy * normal_sign;
      ny = ux * normal_sign;
    }
    CPSEG_INLINE Floats along(Floats cx, float cy) const {
      return multiply_add(ux, cx - x, splat<Floats>(uy) * (splat<Floats>(cy) - y));
    }
    CPSEG_INLINE Floats across(Floats cx, float cy) const {
      return multiply_add(nx, cx - x, splat<Floats>(ny) * (splat<Floats>(cy) - y));
    }
    CPSEG_INLINE Floats clamp_to_edge(Floats along) const {
      return clamp(along, Floats{}, splat<Floats>(length));
    }
  };

  // One edge per lane. Unused lanes repeat the last edge.
  struct EdgeGroup {
    Floats x, y, ux, uy, length;
    Floats vx, vy, squared_distance;  // vector from the edge's nearest point to the tile center

    void set(int lane, const Edge& edge) {
      x[lane] = edge.x;
      y[lane] = edge.y;
      ux[lane] = edge.ux;
      uy[lane] = edge.uy;
      length[lane] = edge.length;
    }
    CPSEG_INLINE Floats update_distances(float cx, float cy) {
      const Floats dx = cx - x, dy = cy - y, foot = clamp(multiply_add(ux, dx, uy * dy), Floats{}, length);
      vx = multiply_add(-foot, ux, dx);
      vy = multiply_add(-foot, uy, dy);
      return squared_distance = multiply_add(vx, vx, vy * vy);
    }
  };

  struct Tile {
    int left, top;
    Floats x, distance[kTileRows], value[kTileRows],
        grad_distance[kTileRows];  // the last is d value / d distance
    Ints nearest[kTileRows];       // edge index, or -1 for an out-of-bounds or processed cell

    CPSEG_INLINE float y(int row) const { return top + row + 0.5f; }
  };

  // Gradient accumulated for one edge: tangential (`u`) and normal (`n`) components, and the part of each
  // that belongs to the end vertex (`u_at_end`, `n_at_end`).
  struct EdgeGradient {
    Floats u{}, n{}, u_at_end{}, n_at_end{};
  };

  CPSEG_INLINE int64_t get_first_cell(const Tile& tile, int row) const {
    return int64_t{tile.top + row} * size_.width + tile.left;
  }
  static CPSEG_INLINE Floats get_cell_centers(int left) {
    return __builtin_convertvector(get_lane_indices() + left, Floats) + 0.5f;
  }

  // Even-odd rule: in each row that it crosses, an edge inverts the cells to its left.
  void mark_inside() {
    const int vector_count = vector_count_;
    inside_.assign(int64_t{size_.height + kTileRows} * vector_count, Ints{});
    const auto find_first_row = [&](float y) {
      return int(std::ceil(clamp<double>(y - 0.5, 0, size_.height)));
    };
    for (const Edge edge : edges_) {
      for (int row = find_first_row(edge.top), end = find_first_row(edge.bottom); row < end; ++row) {
        Ints* inside = inside_.data() + int64_t{row} * vector_count;
        for (int v = 0; v < vector_count; ++v)
          inside[v] ^= edge.across(get_cell_centers(v * kLanes), row + 0.5f) > 0;
      }
    }
  }

  // Sets a bit in `candidate_bits` for each edge that can be nearest to a cell of the tile. At offset s from
  // the tile center, an edge's squared distance is in [d + 2 v.s, d + 2 v.s + s.s], where d is its
  // `squared_distance`. An edge is culled if its lower bound exceeds, over the whole tile, the upper bound of
  // the edge nearest to the center.
  CPSEG_INLINE void find_candidate_edges(int left, int top, uint64_t* candidate_bits) {
    constexpr float kSpanX = kLanes - 1, kSpanY = kTileRows - 1;
    Floats min_squared = splat<Floats>(HUGE_VALF), best_x{}, best_y{};
    for (EdgeGroup& group : groups_) {
      const Ints is_nearer =
          group.update_distances(left + 0.5f * kLanes, top + 0.5f * kTileRows) < min_squared;
      best_x = is_nearer ? group.vx : best_x;
      best_y = is_nearer ? group.vy : best_y;
      min_squared = minimum(min_squared, group.squared_distance);
    }
    const float squared_distance = min_lanes(min_squared);
    const Ints best = splat<Ints>(find_first_lane(min_squared == squared_distance));
    best_x = permute(best_x, best);
    best_y = permute(best_y, best);
    const float upper_bound =
        1.001f * (squared_distance + (kSpanX * kSpanX + kSpanY * kSpanY) / 4);  // 1.001 covers rounding
    uint64_t word = 0;
    size_t first = 0;
    for (const EdgeGroup& group : groups_) {
      const Floats margin = kSpanX * abs_lanes(group.vx - best_x) + kSpanY * abs_lanes(group.vy - best_y);
      word = (first % 64 ? word : 0) | to_bitmask(group.squared_distance <= upper_bound + margin)
                                           << first % 64;
      candidate_bits[first / 64] = word;
      first += kLanes;
    }
    candidate_bits[word_count_ - 1] = word & ~uint64_t{0} >> -edges_.size() % 64;
  }

  template <bool kTrackNearest, class Visit>
  CPSEG_INLINE void for_each_tile(Visit visit) {
    [[maybe_unused]] const FlushSubnormals flush;
    for (int top = 0; top < size_.height; top += kTileRows) {
      // A separate branch-free loop lets the processor overlap the searches of consecutive tiles.
      for (int v = 0; v < vector_count_; ++v)
        find_candidate_edges(v * kLanes, top, &candidate_bits_[int64_t{v} * word_count_]);
      for_each_vector(size_.width, [&](int left, auto lanes) {
        Tile tile{left, top, get_cell_centers(left)};
        compute_distances<kTrackNearest>(tile);
        apply_sigmoid(tile);
        visit(tile, lanes);
      });
    }
  }

  template <class Visit>
  CPSEG_INLINE void for_each_saved_tile(Visit visit) {
    [[maybe_unused]] const FlushSubnormals flush;
    for (const Tile *saved = saved_tiles_.data(), *end = saved + saved_tiles_.size(); saved < end;) {
      for_each_vector(size_.width, [&](int, auto lanes) {
        Tile tile = *saved++;
        visit(tile, lanes);
      });
    }
  }

  template <bool kTrackNearest>
  CPSEG_INLINE void compute_distances(Tile& tile) {
    Floats min_squared[kTileRows];
    CPSEG_UNROLLED_FOR (row, kTileRows) min_squared[row] = splat<Floats>(HUGE_VALF);
    const uint64_t* candidate_bits = &candidate_bits_[int64_t{tile.left / kLanes} * word_count_];
    for (int word = 0; word < word_count_; ++word)
      for (uint64_t bits = candidate_bits[word]; bits; bits &= bits - 1) {
        const int k = 64 * word + __builtin_ctzll(bits);
        const Edge& edge = edges_[k];
        CPSEG_UNROLLED_FOR (row, kTileRows) {
          const Floats along = edge.along(tile.x, tile.y(row)), across = edge.across(tile.x, tile.y(row));
          const Floats overshoot = along - edge.clamp_to_edge(along),
                       squared_distance = multiply_add(overshoot, overshoot, across * across);
          if (kTrackNearest)
            tile.nearest[row] = squared_distance < min_squared[row] ? splat<Ints>(k) : tile.nearest[row];
          min_squared[row] = minimum(squared_distance, min_squared[row]);
        }
      }
    CPSEG_UNROLLED_FOR (row, kTileRows) tile.distance[row] = sqrt_lanes(min_squared[row]);
  }

  CPSEG_INLINE void apply_sigmoid(Tile& tile) const {
    Floats odds[kTileRows];
    CPSEG_UNROLLED_FOR (row, kTileRows) odds[row] = -kLog2E * sharpness_ * tile.distance[row];
    exp2_lanes(odds);
    CPSEG_UNROLLED_FOR (row, kTileRows) {
      const Ints inside = inside_[int64_t{tile.top + row} * vector_count_ + tile.left / kLanes];
      const Floats max_prob = 1 / (1 + odds[row]), min_prob = odds[row] * max_prob,
                   grad_distance = sharpness_ * max_prob * min_prob;
      tile.value[row] = inside < 0 ? max_prob : min_prob;
      tile.grad_distance[row] = inside < 0 ? grad_distance : -grad_distance;
    }
  }

  // The gradient of a cell's distance acts on its nearest point, and is split between that edge's two
  // vertices. A tile has few distinct nearest edges, so the loop iterates over them and needs no gather.
  CPSEG_INLINE void accumulate_edge_gradients(Tile& tile) {
    Floats grad_over_distance[kTileRows];
    CPSEG_UNROLLED_FOR (row, kTileRows)
      grad_over_distance[row] = tile.grad_distance[row] / maximum(tile.distance[row], splat<Floats>(1e-12f));
    for (;;) {
      Ints max_edge = tile.nearest[0];
      CPSEG_UNROLLED_FOR (row, kTileRows) max_edge = maximum(max_edge, tile.nearest[row]);
      if (!any(max_edge >= 0)) return;
      const int k = max_edge[find_first_lane(max_edge >= 0)];
      const Edge& edge = edges_[k];
      const float inverse_length = edge.length > 0 ? 1 / edge.length : 0;
      EdgeGradient sum;
      CPSEG_UNROLLED_FOR (row, kTileRows) {
        const Ints is_nearest = tile.nearest[row] == k;
        const Floats along = edge.along(tile.x, tile.y(row)), across = edge.across(tile.x, tile.y(row));
        const Floats foot = edge.clamp_to_edge(along), overshoot = along - foot,
                     grad_distance = tile.grad_distance[row];
        const Floats u = select_or_zero(is_nearest, overshoot * grad_over_distance[row]);
        const Floats n = select_or_zero(is_nearest, overshoot != 0 ? across * grad_over_distance[row]
                                                    : across > 0   ? grad_distance
                                                                   : -grad_distance);
        sum.u += u;
        sum.u_at_end = multiply_add(foot, u, sum.u_at_end);
        sum.n += n;
        sum.n_at_end = multiply_add(foot, n, sum.n_at_end);
        tile.nearest[row] |= is_nearest;
      }
      EdgeGradient& total = edge_gradients_[k];
      total.u += sum.u;
      total.u_at_end = multiply_add(inverse_length, sum.u_at_end, total.u_at_end);
      total.n += sum.n;
      total.n_at_end = multiply_add(inverse_length, sum.n_at_end, total.n_at_end);
    }
  }

  const float* points_;
  Size size_;
  int vector_count_, word_count_;
  float scale_x_, scale_y_, sharpness_;
  std::vector<Edge> edges_;
  std::vector<EdgeGroup> groups_;
  std::vector<uint64_t> candidate_bits_;  // [vector_count,word_count]: one bit per edge, for one row of tiles
  std::vector<Ints> inside_;              // [h + kTileRows,vector_count]
  std::vector<EdgeGradient> edge_gradients_;
  std::vector<Tile> saved_tiles_;
};

// Returns the number of contours per parallel chunk.
inline int64_t compute_contour_grain(const Tensor& contours, Size size) {
  return compute_grain(1 << 16, size.area() * contours.size[1]);
}

}  // namespace cpseg::cpu
