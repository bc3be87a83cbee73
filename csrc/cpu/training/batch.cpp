#include "cpu/training/batch.h"

#include <algorithm>
#include <stdexcept>

#include "cpu/common/parallel.h"
#include "cpu/common/triangle_filter.h"
#include "cpu/geometry/polygon_properties.h"
#include "cpu/raster/contour_tracer.h"

namespace cpseg::cpu {
namespace {

// One pass of Sutherland-Hodgman: keeps the side where `sign * (point.*axis - limit) >= 0`.
void clip_ring(const std::vector<Point>& ring, double Point::*axis, double sign, double limit,
               std::vector<Point>& clipped) {
  clipped.clear();
  for (size_t i = 0; i < ring.size(); ++i) {
    const Point start = ring[i], end = ring[i + 1 < ring.size() ? i + 1 : 0];
    const double start_distance = sign * (start.*axis - limit), end_distance = sign * (end.*axis - limit);
    if (start_distance >= 0) clipped.push_back(start);
    if ((start_distance >= 0) == (end_distance >= 0)) continue;
    const double fraction = start_distance / (start_distance - end_distance);
    clipped.push_back({start.x + (end.x - start.x) * fraction, start.y + (end.y - start.y) * fraction});
    clipped.back().*axis = limit;
  }
}

}  // namespace

std::tuple<Buffer<double>, Buffer<int64_t>, Buffer<int64_t>, Buffer<bool>, Buffer<int64_t>, Buffer<double>>
crop_polygons(const Tensor& points, const Tensor& part_starts, const Tensor& instance_starts,
              const Tensor& holes, const Tensor& index, const Tensor& matrices, const Tensor& boxes) {
  const Polygons source{points.as<Point>(), part_starts.as<int64_t>(),   instance_starts.as<int64_t>(),
                        holes.as<bool>(),   instance_starts.size[0] - 1, holes.size[0],
                        points.size[0]};
  PolygonBatch batch;
  Buffer<int64_t> rows;
  Buffer<double> full_areas;
  std::vector<Point> ring, scratch;
  for (int64_t n = 0; n < index.size[0]; ++n) {
    const int64_t instance = index.as<int64_t>()[n];
    if (instance < 0 || instance >= source.count) throw std::out_of_range("index is out of range");
    const Box bounds = compute_bounding_box(source, instance);
    if (bounds.empty()) continue;
    const double *matrix = matrices.as<double>() + 6 * n, *box = boxes.as<double>() + 4 * n;
    const int64_t initial_part_count = batch.holes.size();
    for (int64_t part = source.instance_starts[instance]; part < source.instance_starts[instance + 1];
         ++part) {
      ring.clear();
      bool is_inside = true;
      for (int64_t i = source.part_starts[part]; i < source.part_starts[part + 1]; ++i) {
        const auto [x, y] = source.points[i];
        const Point point{matrix[0] * x + matrix[1] * y + matrix[2],
                          matrix[3] * x + matrix[4] * y + matrix[5]};
        is_inside &= (point.x >= box[0]) & (point.y >= box[1]) & (point.x <= box[2]) & (point.y <= box[3]);
        ring.push_back(point);
      }
      for (int side = 0; side < 4 && !is_inside; ++side) {
        clip_ring(ring, side % 2 ? &Point::y : &Point::x, side < 2 ? 1 : -1, box[side], scratch);
        ring.swap(scratch);
      }
      if (ring.size() < 3) continue;
      for (const Point point : ring) batch.add_point(point.x, point.y);
      batch.end_part(source.holes[part]);
    }
    if (batch.holes.size() == initial_part_count) continue;
    batch.end_instance();
    rows.push_back(n);
    Point unused{};
    const double determinant = matrix[0] * matrix[4] - matrix[1] * matrix[3];
    full_areas.push_back(compute_moments(source, instance, bounds, unused).twice_area / 2 *
                         std::abs(determinant));
  }
  return {std::move(batch.coordinates),
          std::move(batch.part_starts),
          std::move(batch.instance_starts),
          std::move(batch.holes),
          std::move(rows),
          std::move(full_areas)};
}

void normalize_samples(const std::vector<Tensor>& samples, const Tensor& scales, const Tensor& shift,
                       const Tensor& images) {
  const int64_t channel_count = images.size[1], height = images.size[2],
                row_size = images.size[3] * channel_count;
  parallel_for<Buffer<float>>(
      samples.size() * height, compute_grain(1 << 14, row_size), [&](int64_t index, Buffer<float>& buffer) {
        const int64_t image = index / height, y = index % height;
        const Tensor& sample = samples[image];
        const int64_t width = y < sample.size[1] ? sample.size[2] : 0, x_stride = sample.stride[2];
        float *row = images.as<float>() + index * row_size, *values = buffer.resize(width);
        std::fill(row + width * channel_count, row + row_size, 0.f);
        for (int64_t channel = 0; channel < channel_count && width; ++channel) {
          if (channel < sample.size[0]) {
            visit_floats(sample, [&](const auto* data) {
              const auto* source = data + channel * sample.stride[0] + y * sample.stride[1];
              for (int64_t x = 0; x < width; ++x) values[x] = to_float(source[x * x_stride]);
            });
          }
          const float scale = scales.as<float>()[image * channel_count + channel],
                      offset = shift.as<float>()[channel];
          for (int64_t x = 0; x < width; ++x) row[x * channel_count + channel] = values[x] * scale - offset;
        }
      });
}

void resize_and_flip(const Tensor& source, bool flip_x, bool flip_y, const Tensor& output) {
  const int64_t height = output.size[1], width = output.size[2], source_width = source.size[2];
  const TriangleFilter vertical(source.size[1], height), horizontal(source_width, width);
  const int64_t grain =
      compute_grain(1 << 16, width * horizontal.tap_count + source_width * vertical.tap_count);
  parallel_for<std::vector<float>>(
      output.size[0] * height, grain, [&](int64_t index, std::vector<float>& row) {
        const int64_t channel = index / height, y = flip_y ? height - 1 - index % height : index % height;
        row.assign(source_width, 0);
        for (int t = 0; t < vertical.tap_count; ++t) {
          const float* values =
              source.as<float>() + channel * source.stride[0] + (vertical.starts[y] + t) * source.stride[1];
          const float weight = vertical.weights[y * vertical.tap_count + t];
          for (int64_t x = 0; x < source_width; ++x) row[x] += weight * values[x * source.stride[2]];
        }
        float* destination = output.as<float>() + index * width;
        const auto filter_row = [&](auto tap_count) {
          for (int64_t x = 0; x < width; ++x) {
            float sum = 0;
            for (int t = 0; t < tap_count; ++t)
              sum += horizontal.weights[x * tap_count + t] * row[horizontal.starts[x] + t];
            destination[x] = sum;
          }
        };
        horizontal.tap_count == 2 ? filter_row(std::integral_constant<int, 2>())
                                  : filter_row(horizontal.tap_count);
        if (flip_x) std::reverse(destination, destination + width);
      });
}

}  // namespace cpseg::cpu
