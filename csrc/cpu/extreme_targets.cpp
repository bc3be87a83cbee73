#include "cpu/kernels.h"

namespace cpseg::cpu {
namespace {

struct Cell {
  int64_t x, y;
};

// An instance in heatmap coordinates.
struct InstanceKeypoints {
  Cell keypoints[5];  // top, left, bottom, right and center
  float width, height;

  // `points` and `offsets` are [4,2].
  InstanceKeypoints(const float* points, float stride, Size size, float* offsets) {
    bool all_finite = true;
    for (int k = 0; k < 8; ++k) all_finite &= std::isfinite(points[k] / stride);
    float x[4], y[4];
    for (int k = 0; k < 4; ++k) {
      x[k] = all_finite ? clamp<float>(points[2 * k] / stride, 0, size.width) : 0;
      y[k] = all_finite ? clamp<float>(points[2 * k + 1] / stride, 0, size.height) : 0;
      keypoints[k] = {minimum<int>(x[k], size.width - 1), minimum<int>(y[k], size.height - 1)};
      offsets[2 * k] = x[k] - keypoints[k].x;
      offsets[2 * k + 1] = y[k] - keypoints[k].y;
    }
    keypoints[4] = {(keypoints[1].x + keypoints[3].x) / 2, (keypoints[0].y + keypoints[2].y) / 2};
    width = std::ceil(x[3] - x[1]);
    height = std::ceil(y[2] - y[0]);
  }

  bool empty() const { return width <= 0 || height <= 0; }

  // Solves (width - 2r) (height - 2r) = min_overlap * width * height, or applies CornerNet's formula.
  int64_t compute_radius(float min_overlap, bool cornernet_radius) const {
    if (cornernet_radius) {
      const float scaled_sum = min_overlap * (width + height);
      return std::sqrt(scaled_sum * scaled_sum + 4 * min_overlap * (1 - min_overlap) * width * height) -
             scaled_sum;
    }
    const float side_difference = width - height;
    return (width + height -
            std::sqrt(side_difference * side_difference + 4 * min_overlap * width * height)) /
           4;
  }
};

// The Gaussian is separable: the same 1D profile applies along x and y.
void draw_gaussian(float* map, Size size, Cell center, int64_t radius, Buffer<float>& scratch) {
  const int64_t clipped_radius = minimum<int64_t>(radius, maximum(size.height, size.width));
  const double sigma = (2 * radius + 1) / 6.0;
  float* profile = scratch.resize(2 * clipped_radius + 1) + clipped_radius;
  for (int64_t d = 0; d <= clipped_radius; ++d)
    profile[d] = profile[-d] = std::exp(float(-d * d / (2 * sigma * sigma)));

  const int64_t left = maximum(-clipped_radius, -center.x),
                right = minimum(clipped_radius, size.width - 1 - center.x);
  for (int64_t dy = maximum(-clipped_radius, -center.y);
       dy <= minimum(clipped_radius, size.height - 1 - center.y); ++dy) {
    float* row = map + (center.y + dy) * size.width + center.x;
    const float height = profile[dy];
    for (int64_t dx = left; dx <= right; ++dx) row[dx] = maximum(row[dx], height * profile[dx]);
  }
}

// Only overwrites zeros, so Gaussians take precedence regardless of drawing order.
void mark_box_ignored(float* map, Size size, const Cell* keypoints) {
  for (int64_t y = keypoints[0].y; y <= keypoints[2].y; ++y) {
    float* row = map + y * size.width;
    for (int64_t x = keypoints[1].x; x <= keypoints[3].x; ++x) row[x] = row[x] == 0 ? -1 : row[x];
  }
}

}  // namespace

void extreme_targets(const Tensor& points, const Tensor& labels, const Tensor& image_index,
                     const Tensor& crowd, float stride, float min_overlap, int64_t min_radius,
                     bool cornernet_radius, const Tensor& heatmaps, const Tensor& cells,
                     const Tensor& offsets, const Tensor& valid) {
  const Size size{int(heatmaps.size[3]), int(heatmaps.size[4])};
  const int64_t count = points.size[0];
  Buffer<InstanceKeypoints> instances;
  for (int64_t n = 0; n < count; ++n) {
    instances.push_back({points.as<float>() + 8 * n, stride, size, offsets.as<float>() + 8 * n});
    std::copy_n(instances[n].keypoints, 4, cells.as<Cell>() + 4 * n);
    valid.as<bool>()[n] = !instances[n].empty() && !(crowd.data && crowd.as<bool>()[n]);
  }
  parallel_for<Buffer<float>>(heatmaps.size[0] * 5, 1, [&](int64_t item, Buffer<float>& scratch) {
    for (int64_t n = 0; n < count; ++n) {
      if (image_index.as<int64_t>()[n] != item / 5 || instances[n].empty()) continue;
      float* map = heatmaps.as<float>() + (item * heatmaps.size[2] + labels.as<int64_t>()[n]) * size.area();
      if (valid.as<bool>()[n]) {
        draw_gaussian(map, size, instances[n].keypoints[item % 5],
                      maximum(instances[n].compute_radius(min_overlap, cornernet_radius), min_radius),
                      scratch);
      } else {
        mark_box_ignored(map, size, instances[n].keypoints);
      }
    }
  });
}

}  // namespace cpseg::cpu
