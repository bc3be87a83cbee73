// The methods of the Polygons class.
#include <array>

#include "cpu/conversions.h"
#include "cpu/geometry/polygon_properties.h"
#include "cpu/kernels.h"

namespace cpseg::cpu {
namespace {

// Returns [N,kWidth], flattened: `compute_row(n, box)` for each instance, or zeros for an empty instance.
template <int kWidth, class ComputeRow>
Buffer<double> map_instances(const Polygons& polygons, ComputeRow compute_row) {
  Buffer<double> values(kWidth * polygons.count);
  const int64_t grain = compute_grain(1 << 12, polygons.point_count / maximum<int64_t>(polygons.count, 1));
  parallel_for(polygons.count, grain, [&](int64_t n) {
    const Box box = compute_bounding_box(polygons, n);
    const auto row = box.empty() ? std::array<double, kWidth>{} : compute_row(n, box);
    std::copy(row.begin(), row.end(), &values[kWidth * n]);
  });
  return values;
}

}  // namespace

Buffer<double> polygon_boxes(const Polygons& polygons) {
  return map_instances<4>(polygons, [](int64_t, const Box& box) {
    return std::array{box.x0, box.y0, box.x1, box.y1};
  });
}

Buffer<double> polygon_areas(const Polygons& polygons) {
  return map_instances<1>(polygons, [&](int64_t n, const Box& box) {
    Point unused{};
    return std::array{compute_moments(polygons, n, box, unused).twice_area / 2};
  });
}

Buffer<double> polygon_centroids(const Polygons& polygons) {
  return map_instances<2>(polygons, [&](int64_t n, const Box& box) {
    const Point center = compute_centroid(polygons, n, box);
    return std::array{center.x, center.y};
  });
}

Buffer<double> transform_polygons(const Polygons& polygons, const Tensor& matrices) {
  Buffer<double> coordinates(2 * polygons.point_count);
  const int64_t grain = compute_grain(1 << 15, polygons.point_count / maximum<int64_t>(polygons.count, 1));
  const int64_t* stride = matrices.stride;
  parallel_for(polygons.count, grain, [&](int64_t n) {
    double matrix[6];
    for (int i = 0; i < 6; ++i)
      matrix[i] = matrices.as<double>()[n * stride[0] + i / 3 * stride[1] + i % 3 * stride[2]];
    for (int64_t v = polygons.get_first_point(n), end = polygons.get_first_point(n + 1); v < end; ++v) {
      const auto [x, y] = polygons.points[v];
      coordinates[2 * v] = matrix[0] * x + matrix[1] * y + matrix[2];
      coordinates[2 * v + 1] = matrix[3] * x + matrix[4] * y + matrix[5];
    }
  });
  return coordinates;
}

}  // namespace cpseg::cpu
