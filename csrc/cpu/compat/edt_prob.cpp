// Exact Euclidean distance transform of all objects at once: a pass over the columns, then a pass over the
// rows with the lower envelope of parabolas (Felzenszwalb and Huttenlocher, 2012).
#include <unordered_map>
#include <vector>

#include "cpu/common/label_image.h"
#include "cpu/kernels.h"

namespace cpseg::cpu {
namespace {

constexpr int kColumnsPerTask = 512;

// For `count` columns, writes each pixel's vertical distance to the nearest different label, or infinity. The
// image border does not count as a different label.
template <class T>
void compute_column_distances(const T* __restrict labels, Size size, int count, float* __restrict distances) {
  const int64_t width = size.width, last = size.area() - width;
  for (int j = 0; j < count; ++j) distances[j] = HUGE_VALF;
  for (int64_t row = width; row <= last; row += width) {
    for (int64_t index = row; index < row + count; ++index) {
      const float above = distances[index - width];
      distances[index] = 1 + (labels[index] == labels[index - width] ? above : 0);
    }
  }
  for (int64_t row = last - width; row >= 0; row -= width) {
    for (int64_t index = row; index < row + count; ++index) {
      const float below = distances[index + width];
      distances[index] = minimum(distances[index], 1 + (labels[index] == labels[index + width] ? below : 0));
    }
  }
}

// Columns [first, end) of a row that belong to one object. `max_distance` is their largest squared distance.
struct Run {
  int first, end;
  float max_distance;
};

class LowerEnvelope {
 public:
  // Replaces the run's vertical distances with squared Euclidean distances, and returns their maximum.
  float transform_run(float* row, int width, int first, int end, double dy, double dx) {
    const double aspect = dy / dx;
    parabolas_.clear();
    if (first > 0) add(first - 1, 0);
    for (int j = first; j < end; ++j) {
      if (row[j] < HUGE_VALF) add(j, (row[j] * aspect) * (row[j] * aspect));
    }
    if (end < width) add(end, 0);

    float max_distance = 0;
    const Parabola *lowest = parabolas_.begin(), *last = parabolas_.end() - 1;
    for (int j = first; j < end; ++j) {
      while (lowest < last && lowest[1].start < j) ++lowest;
      row[j] = dx * dx * (lowest->height + (j - lowest->column) * (j - lowest->column));
      max_distance = maximum(max_distance, row[j]);
    }
    return max_distance;
  }

 private:
  struct Parabola {
    double column, height, start;  // the parabola is on the envelope from column `start`
  };

  void add(double column, double height) {
    double start = -HUGE_VAL;
    for (; parabolas_.size(); parabolas_.set_end(parabolas_.end() - 1)) {
      const Parabola& top = parabolas_.end()[-1];
      start = ((height - top.height) / (column - top.column) + column + top.column) / 2;
      if (start > top.start) break;
    }
    parabolas_.push_back({column, height, start});
  }

  Buffer<Parabola> parabolas_;
};

template <class T>
void compute_edt_prob(const T* labels, Size size, uint64_t max_label, double dy, double dx, float* prob) {
  const int width = size.width;
  parallel_for(ceil_div(width, kColumnsPerTask), 1, [&](int64_t strip) {
    const int first = strip * kColumnsPerTask;
    compute_column_distances(labels + first, size, minimum(kColumnsPerTask, width - first), prob + first);
  });

  std::vector<Buffer<Run>> runs(size.height);
  const int64_t grain = compute_grain(1 << 13, width);
  parallel_for<LowerEnvelope>(size.height, grain, [&](int64_t i, LowerEnvelope& envelope) {
    const T* row_labels = labels + i * width;
    float* row = prob + i * width;
    for (int first = 0, end = 0; first < width; first = end) {
      while (end < width && row_labels[end] == row_labels[first]) ++end;
      if (row_labels[first] && row_labels[first] <= max_label) {
        runs[i].push_back({first, end, envelope.transform_run(row, width, first, end, dy, dx)});
      } else {
        std::fill(row + first, row + end, 0.f);
      }
    }
  });

  std::unordered_map<T, float> max_distances;
  for (int64_t i = 0; i < size.height; ++i) {
    for (const Run& run : runs[i]) {
      float& max_distance = max_distances[labels[i * width + run.first]];
      max_distance = maximum(max_distance, run.max_distance);
    }
  }
  parallel_for(size.height, grain, [&](int64_t i) {
    float* row = prob + i * width;
    for (const Run& run : runs[i]) {
      const double divisor = std::sqrt(double(max_distances.at(labels[i * width + run.first]))) + 1e-10;
      for (int j = run.first; j < run.end; ++j) row[j] = std::sqrt(double(row[j])) / divisor;
    }
  });
}

}  // namespace

void edt_prob(const Tensor& labels, int itemsize, uint64_t max_label, double dy, double dx,
              const Tensor& prob) {
  const Size size{int(labels.size[0]), int(labels.size[1])};
  visit_labels(labels, itemsize,
               [&](auto* image) { compute_edt_prob(image, size, max_label, dy, dx, prob.as<float>()); });
}

}  // namespace cpseg::cpu
