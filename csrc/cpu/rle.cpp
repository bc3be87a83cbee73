// The methods of the RLE class.
#include "cpu/common/label_image.h"
#include "cpu/conversions.h"
#include "cpu/geometry/ring_simplifier.h"
#include "cpu/kernels.h"
#include "cpu/raster/contour_tracer.h"
#include "cpu/raster/dense_rasterizer.h"

namespace cpseg::cpu {
namespace {

// Simplifies every ring of `batch` in place.
void simplify_rings(PolygonBatch& batch, double tolerance) {
  RingSimplifier simplifier;
  std::vector<Point> ring;
  Point* points = reinterpret_cast<Point*>(batch.coordinates.begin());
  int64_t kept_count = 0;
  for (int64_t part = 0, begin = 0; part < batch.holes.size(); ++part) {
    ring.assign(points + begin, points + batch.part_starts[part + 1]);
    simplifier.simplify(ring.data(), ring.size(), tolerance,
                        [&](Point point) { points[kept_count++] = point; });
    begin = std::exchange(batch.part_starts[part + 1], kept_count);
  }
  batch.coordinates.resize(2 * kept_count);
}

template <class T>
double compute_mean_intensity(RleMask mask, int height, const T* plane, int64_t row_stride,
                              int64_t column_stride) {
  double sum = 0;
  int64_t count = 0;
  for_each_span(mask, height, [&](Span span) {
    for (int row = span.top; row < span.bottom; ++row) {
      const double value = plane[row * row_stride + span.column * column_stride];
      if (std::is_floating_point_v<T> && !std::isfinite(value)) continue;
      sum += value;
      ++count;
    }
  });
  return count ? sum / count : NAN;
}

}  // namespace

void decode_rle(const RLE& rle, const Tensor& masks) {
  parallel_for<DenseRasterizer>(
      rle.count, compute_dense_grain(rle.size), [&](int64_t n, DenseRasterizer& rasterizer) {
        rasterizer.rasterize(rle[n], rle.size, masks.as<uint8_t>() + n * rle.size.area());
      });
}

Buffer<int64_t> rle_areas(const RLE& rle) {
  Buffer<int64_t> areas(rle.count);
  parallel_for(rle.count, compute_grain(1 << 16, rle.get_mean_bound_count()),
               [&](int64_t n) { areas[n] = compute_area(rle[n]); });
  return areas;
}

Buffer<float> rle_boxes(const RLE& rle) {
  Buffer<float> boxes(4 * rle.count);
  parallel_for(rle.count, compute_grain(1 << 14, rle.get_mean_bound_count()), [&](int64_t n) {
    const PixelBox box = compute_bounding_box(rle[n], rle.size.height);
    boxes[4 * n] = box.x0;
    boxes[4 * n + 1] = box.y0;
    boxes[4 * n + 2] = box.x1;
    boxes[4 * n + 3] = box.y1;
  });
  return boxes;
}

Buffer<double> rle_centroids(const RLE& rle) {
  Buffer<double> centroids(2 * rle.count);
  parallel_for(rle.count, compute_grain(1 << 14, rle.get_mean_bound_count()), [&](int64_t n) {
    int64_t area = 0, twice_x = 0, twice_y = 0;  // below 2^61 on the largest canvas
    for_each_span(rle[n], rle.size.height, [&](Span span) {
      const int64_t length = span.bottom - span.top;
      area += length;
      twice_x += length * (2 * span.column + 1);
      twice_y += length * (span.top + span.bottom);
    });
    centroids[2 * n] = area ? twice_x / (2.0 * area) : NAN;
    centroids[2 * n + 1] = area ? twice_y / (2.0 * area) : NAN;
  });
  return centroids;
}

Buffer<double> rle_mean_intensities(const RLE& rle, const Tensor& image, char kind, int itemsize) {
  const int64_t channel_count = image.size[0], *stride = image.stride;
  Buffer<double> means(rle.count * channel_count);
  const auto measure_masks = [&](const auto* pixels) {
    parallel_for(rle.count, compute_grain(1 << 11, rle.get_mean_bound_count()), [&](int64_t n) {
      const RleMask mask = rle[n];
      for (int64_t c = 0; c < channel_count; ++c) {
        means[n * channel_count + c] =
            compute_mean_intensity(mask, rle.size.height, pixels + c * stride[0], stride[1], stride[2]);
      }
    });
  };
  if (kind == 'f') {
    itemsize == 4 ? measure_masks(image.as<const float>()) : measure_masks(image.as<const double>());
  } else {
    visit_labels(image, itemsize, [&](const auto* pixels) {
      using Signed = std::make_signed_t<std::remove_pointer_t<decltype(pixels)>>;
      kind == 'i' ? measure_masks(image.as<Signed>()) : measure_masks(pixels);
    });
  }
  return means;
}

PolygonBuffers rle_to_polygons(const RLE& rle, double tolerance) {
  PolygonBatch batch;
  ContourTracer tracer;
  for (int64_t n = 0; n < rle.count; ++n) tracer.trace_simple_rings(rle[n], rle.size.height, batch);
  if (tolerance > 0) simplify_rings(batch, tolerance);
  return {std::move(batch.coordinates), std::move(batch.part_starts), std::move(batch.instance_starts),
          std::move(batch.holes)};
}

}  // namespace cpseg::cpu
