#include "cpu/geometry/assignment.h"
#include "cpu/geometry/polar_encoder.h"
#include "cpu/geometry/polygon_properties.h"
#include "cpu/kernels.h"

namespace cpseg::cpu {
namespace {

// Returns the number of rows that take about five microseconds to encode.
int64_t compute_encoding_grain(const Polygons& polygons, int ray_count) {
  const int64_t mean_point_count =
      polygons.get_first_point(polygons.count) / maximum<int64_t>(polygons.count, 1);
  return compute_grain(1 << 15, (mean_point_count + 8) * ray_count);
}

float* get_row(const Tensor& matrix, int64_t row) {
  return matrix ? matrix.as<float>() + row * matrix.size[1] : nullptr;
}

// Returns the positives of each image, sorted by location.
std::vector<std::vector<Positive>> assign_locations(const Polygons& polygons, const Tensor& labels,
                                                    const Tensor& image_index, const Tensor& crowd,
                                                    const Pyramid& pyramid, double radius,
                                                    bool ensure_positive, const Tensor& location_labels) {
  const int64_t batch_size = location_labels.size[0];
  std::vector<std::vector<int64_t>> instances(batch_size);
  for (int64_t n = 0; n < polygons.count; ++n) instances[image_index.as<int64_t>()[n]].push_back(n);

  std::vector<std::vector<Positive>> positives(batch_size);
  const int64_t work_per_image =
      pyramid.location_count + 2048 * polygons.count / maximum<int64_t>(batch_size, 1);
  parallel_for(batch_size, compute_grain(1 << 14, work_per_image), [&](int64_t image) {
    std::vector<LocationAssigner::InstanceState> states;
    states.reserve(instances[image].size());
    for (const int64_t n : instances[image]) {
      const Box box = compute_bounding_box(polygons, n);
      if (box.empty()) continue;
      const InstanceGeometry geometry{box, round_centroid(compute_centroid(polygons, n, box))};
      states.push_back({n, labels.as<int64_t>()[n], crowd && crowd.as<bool>()[n], geometry, 0});
    }
    int64_t* row = location_labels.as<int64_t>() + image * pyramid.location_count;
    positives[image] = LocationAssigner(pyramid, states, row).assign(radius, ensure_positive);
  });
  return positives;
}

}  // namespace

void polar_encode(const Polygons& polygons, const Tensor& origins, const Tensor& instance,
                  const Tensor& distances, const Tensor& offsets) {
  const RayDirections directions(int(distances.size[1]));
  parallel_for<PolarEncoder>(origins.size[0], compute_encoding_grain(polygons, directions.ray_count),
                             [&](int64_t m, PolarEncoder& encoder) {
                               encoder.encode(polygons, instance.as<int64_t>()[m], origins.as<Point>()[m],
                                              directions, get_row(distances, m), get_row(offsets, m));
                             });
}

void polar_targets(const Polygons& polygons, const Tensor& labels, const Tensor& image_index,
                   const Tensor& crowd, const Pyramid& pyramid, double radius, bool ensure_positive,
                   const PolarTargets& out) {
  const auto positives =
      assign_locations(polygons, labels, image_index, crowd, pyramid, radius, ensure_positive, out.labels);
  int64_t *index = out.index.as<int64_t>(), *instance = out.instance.as<int64_t>();
  const int64_t row_count = out.valid.size[0];
  int64_t positive_count = 0;
  for (size_t image = 0; image < positives.size(); ++image) {
    for (const Positive& positive : positives[image]) {
      if (positive_count == row_count) break;
      index[positive_count] = image * pyramid.location_count + positive.location;
      instance[positive_count++] = positive.instance;
    }
  }
  for (int64_t m = 0; m < row_count; ++m) out.valid.as<bool>()[m] = m < positive_count;
  std::fill(index + positive_count, index + row_count, 0);
  std::fill(instance + positive_count, instance + row_count, 0);

  const RayDirections directions(int(out.distances.size[1]));
  parallel_for<PolarEncoder>(
      row_count, compute_encoding_grain(polygons, directions.ray_count),
      [&](int64_t m, PolarEncoder& encoder) {
        float *distances = get_row(out.distances, m), *offsets = get_row(out.offsets, m);
        Point origin{0, 0};
        float min_distance = 0, max_distance = 1;
        if (m < positive_count) {
          origin = pyramid.location(index[m] % pyramid.location_count);
          encoder.encode(polygons, instance[m], origin, directions, distances, offsets);
          min_distance = max_distance = distances[0];
          for (int k = 1; k < directions.ray_count; ++k) {
            min_distance = minimum(min_distance, distances[k]);
            max_distance = maximum(max_distance, distances[k]);
          }
        } else {
          std::fill_n(distances, directions.ray_count, 1.0f);
          if (offsets) std::fill_n(offsets, directions.ray_count, 0.0f);
        }
        get_row(out.origins, m)[0] = float(origin.x);
        get_row(out.origins, m)[1] = float(origin.y);
        out.centerness.as<float>()[m] = compute_centerness(min_distance, max_distance);
      });
}

}  // namespace cpseg::cpu
