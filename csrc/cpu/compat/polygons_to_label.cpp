// StarDist fills by scikit-image's rule, not COCO's: pixel (i, j) is the point (x, y) = (j, i), and it is set
// if that lies inside the polygon (even-odd) or on its outline.
#include <algorithm>
#include <stdexcept>

#include "core/polygons.h"
#include "cpu/kernels.h"

namespace cpseg::cpu {
namespace {

constexpr int kRowsPerBand = 32;

// Without `volatile`, the g++ 12 vectorizer removes the double-float-double conversion of a pair of values.
double round_to_float32(double value) {
  const volatile float rounded = value;
  return rounded;
}

class RowFiller {
 public:
  void fill(const Point* vertices, int64_t count, int i, int width, int label, int* row) {
    below_.clear();
    above_.clear();
    Point a{vertices[count - 1].x, vertices[count - 1].y - i};
    for (int64_t k = 0; k < count; ++k) {
      const Point b{vertices[k].x, vertices[k].y - i};
      if ((a.y > 0) != (b.y > 0)) below_.push_back(compute_crossing(a, b, width));
      if ((a.y < 0) != (b.y < 0)) above_.push_back(compute_crossing(a, b, width));
      if (std::abs(b.y) < kVertexTolerance) {
        const double j = std::rint(b.x);
        if (std::abs(b.x - j) < kVertexTolerance && j >= 0 && j < width) row[int(j)] = label;
      }
      a = b;
    }
    // The crossings just below the row include a span's left endpoint, and those just above include its right
    // endpoint.
    fill_spans(below_, 1, width, label, row);
    fill_spans(above_, 2, width, label, row);
  }

 private:
  static constexpr double kVertexTolerance = 1e-12;

  // Returns the x at which an edge crosses y = 0, in half pixels: even on a pixel, odd between two pixels.
  static int compute_crossing(Point a, Point b, int width) {
    const auto compute_offset = [&](double j) { return ((b.x - j) * a.y - (a.x - j) * b.y) / (a.y - b.y); };
    const double j = std::rint(clamp<double>(compute_offset(0), -1, width)), remainder = compute_offset(j);
    return 2 * int(j) + (remainder > 0) - (remainder < 0);
  }

  static void fill_spans(Buffer<int>& crossings, int shift, int width, int label, int* row) {
    std::sort(crossings.begin(), crossings.end());
    const auto column = [&](int64_t n) { return clamp((crossings[n] + shift) / 2, 0, width); };
    for (int64_t n = 0; n < crossings.size(); n += 2) std::fill(row + column(n), row + column(n + 1), label);
  }

  Buffer<int> below_, above_;
};

}  // namespace

void polygons_to_label(const Tensor& distances, const Tensor& centers, const Tensor& order, double scale_y,
                       double scale_x, const Tensor& labels) {
  const int64_t count = order.size[0], ray_count = distances.size[1];
  const int height = labels.size[0], width = labels.size[1];
  if (!count) return;
  if (!ray_count) throw std::invalid_argument("dist must have at least one ray");
  Buffer<Point> directions(ray_count), vertices(count * ray_count);
  for (int64_t k = 0; k < ray_count; ++k) {
    directions[k] = {std::cos(k * (2 * M_PI / ray_count)), std::sin(k * (2 * M_PI / ray_count))};
  }

  Buffer<Box> boxes(count);
  parallel_for(count, compute_grain(1 << 14, ray_count), [&](int64_t n) {
    const double *ray_distances = distances.as<double>() + n * ray_count,
                 *center = centers.as<double>() + 2 * n;
    boxes[n] = Box{};
    for (int64_t k = 0; k < ray_count; ++k) {
      // StarDist rounds to float32 after each of the three steps.
      const auto compute_coordinate = [&](double direction, double scale, double origin) {
        return round_to_float32(round_to_float32(round_to_float32(ray_distances[k] * direction) * scale) +
                                origin);
      };
      const Point vertex{compute_coordinate(directions[k].x, scale_x, center[1]),
                         compute_coordinate(directions[k].y, scale_y, center[0])};
      if (!vertex.is_finite()) throw std::invalid_argument("dist and points must be finite in float32");
      boxes[n].add(vertices[n * ray_count + k] = vertex);
    }
  });

  // One thread per band of rows draws the polygons in order.
  const int64_t band_count = ceil_div(height, kRowsPerBand), grain = count * ray_count < 256 ? band_count : 1;
  parallel_for<RowFiller>(band_count, grain, [&](int64_t band, RowFiller& filler) {
    const double top = band * kRowsPerBand, bottom = minimum<double>(top + kRowsPerBand, height) - 1;
    for (int64_t rank = 0; rank < count; ++rank) {
      const int64_t n = order.as<int64_t>()[rank];
      const double first = maximum(top, std::floor(boxes[n].y0)),
                   last = minimum(bottom, std::ceil(boxes[n].y1));
      if (first > last || boxes[n].x1 < -1 || boxes[n].x0 > width) continue;
      for (int i = first; i <= last; ++i) {
        filler.fill(&vertices[n * ray_count], ray_count, i, width, n + 1,
                    labels.as<int>() + int64_t{i} * width);
      }
    }
  });
}

}  // namespace cpseg::cpu
