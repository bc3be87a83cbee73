// Each lane is one of kLanes adjacent pixels of a row. All lanes march along the same ray direction, so each
// step is one contiguous load.
#include <algorithm>

#include "cpu/common/label_image.h"
#include "cpu/common/simd.h"
#include "cpu/kernels.h"

namespace cpseg::cpu {
namespace {

// Rounds to the nearest integer, ties to even, for |value| < 2^22. The addition moves the result into the
// mantissa.
template <class Integer, class Real>
CPSEG_INLINE Integer round_to_int(Real value) {
  return bit_cast<Integer>(value + 0x1.8p23f) - bit_cast<int>(0x1.8p23f);
}

// Returns all ones in each lane where labels[lane] == expected[lane].
template <class T>
CPSEG_INLINE Ints compare_labels(const T* labels, const T* expected) {
#if defined(__AVX512F__)  // GCC would widen the comparison through memory
  if constexpr (sizeof(T) == 1) {
    return Ints(_mm512_movm_epi32(_mm_cmpeq_epi8_mask(load<__m128i>(labels), load<__m128i>(expected))));
  } else if constexpr (sizeof(T) == 2) {
    return Ints(_mm512_movm_epi32(_mm256_cmpeq_epi16_mask(load<__m256i>(labels), load<__m256i>(expected))));
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 1) {
    return Ints(_mm256_cvtepi8_epi32(_mm_cmpeq_epi8(_mm_loadu_si64(labels), _mm_loadu_si64(expected))));
  } else if constexpr (sizeof(T) == 2) {
    return Ints(_mm256_cvtepi16_epi32(_mm_cmpeq_epi16(load<__m128i>(labels), load<__m128i>(expected))));
  }
#endif
  int is_equal[kLanes];
#pragma omp simd
  for (int lane = 0; lane < kLanes; ++lane) is_equal[lane] = -(labels[lane] == expected[lane]);
  return load<Ints>(is_equal);
}

// A ray direction, with its first steps precomputed while their rounded offsets are the same for every pixel.
struct Ray {
  static constexpr int kMaxPrecomputedSteps = 64;

  struct Step {
    float y, x;
    int64_t offset;  // in elements of the label image
  };

  Ray(float dy, float dx, Size size)
      : dy(dy), dx(dx), boundary_correction(0.5f / maximum(std::abs(dy), std::abs(dx)) - 1) {
    // Adding a pixel coordinate perturbs a step by less than `tolerance`, which only affects values near a
    // half-integer.
    const float tolerance = (maximum(size.height, size.width) + kMaxPrecomputedSteps) * 0x1p-23f;
    const auto rounds_consistently = [&](float value) {
      return std::abs(value - round_to_int<int>(value)) < 0.5f - tolerance;
    };
    const int max_steps = minimum(kMaxPrecomputedSteps, minimum(size.height, size.width) / 2);
    for (float y = dy, x = dx; step_count < max_steps && rounds_consistently(y) && rounds_consistently(x);
         y += dy, x += dx) {
      steps[step_count++] = {y, x, int64_t{round_to_int<int>(y)} * size.width + round_to_int<int>(x)};
    }
  }

  float dy, dx;
  float boundary_correction;  // in steps, from the first outside point to the approximate pixel boundary
  int step_count = 0;
  Step steps[kMaxPrecomputedSteps];
};

template <class T>
class RayMarcher {
 public:
  // The lanes start at row `i`, columns [j, j + kLanes). Lanes past the end of the row are background.
  RayMarcher(const T* image, Size size, int i, int j)
      : image_(image),
        start_(image + int64_t{i} * size.width + j),
        size_(size),
        i_(i),
        j_(j),
        margin_(std::min({i, j, size.height - 1 - i, size.width - kLanes - j})) {
    std::copy_n(start_, minimum(kLanes, size.width - j), start_labels_);
  }

  CPSEG_INLINE Ints get_foreground_mask() const {
    const T background[kLanes] = {};
    return ~compare_labels(start_labels_, background);
  }

  // Returns the distance along `ray` for the lanes that are set in `inside`.
  CPSEG_INLINE Floats march(Ints inside, const Ray& ray) const {
    Floats y{}, x{};
    float row_offset = 0, column_offset = 0;
    // The first `margin_` precomputed steps stay inside the image and need no bounds check.
    for (int n = 0, count = minimum(ray.step_count, margin_); n < count; ++n) {
      row_offset = ray.steps[n].y;
      column_offset = ray.steps[n].x;
      y = inside ? row_offset : y;
      x = inside ? column_offset : x;
      inside &= compare_labels(start_ + ray.steps[n].offset, start_labels_);
      if (!any(inside)) return compute_distance(y, x, ray);
    }
    const Floats starts = __builtin_convertvector(j_ + get_lane_indices(), Floats);
    do {
      row_offset += ray.dy;
      column_offset += ray.dx;
      y = inside ? row_offset : y;
      x = inside ? column_offset : x;
      const int row = round_to_int<int>(float(i_) + row_offset);
      if (uint32_t(row) >= uint32_t(size_.height)) break;
      const Ints columns = round_to_int<Ints>(starts + column_offset);
      inside &= UInts(columns) < uint32_t(size_.width);
      inside &= match_labels(int64_t{row} * size_.width, columns, inside);
    } while (any(inside));
    return compute_distance(y, x, ray);
  }

 private:
  static CPSEG_INLINE Floats compute_distance(Floats y, Floats x, const Ray& ray) {
    y += ray.boundary_correction * ray.dy;
    x += ray.boundary_correction * ray.dx;
    Floats distances = y * y + x * x;
    for (int lane = 0; lane < kLanes; ++lane) distances[lane] = std::sqrt(distances[lane]);
    return distances;
  }

  // Compares the labels at `columns` of one row with the start labels. Valid for lanes set in `inside`.
  CPSEG_INLINE Ints match_labels(int64_t row_start, Ints columns, Ints inside) const {
    const int64_t first = row_start + columns[0];
    if (first >= 0 && first + kLanes <= size_.area() && !any(columns - get_lane_indices() - columns[0])) {
      return compare_labels(image_ + first, start_labels_);
    }
    // Fallback at both ends of the image buffer, and at half-integer columns, where adjacent lanes round
    // differently.
    return match_labels_gathered(image_ + row_start, columns, inside);
  }

  __attribute__((noinline, cold)) Ints match_labels_gathered(const T* row, Ints columns, Ints inside) const {
    T gathered[kLanes];
    columns &= inside;
    for (int lane = 0; lane < kLanes; ++lane) gathered[lane] = row[columns[lane]];
    return compare_labels(gathered, start_labels_);
  }

  const T *image_, *start_;
  Size size_;
  int i_, j_, margin_;
  T start_labels_[kLanes] = {};
};

// Writes `out` [w,ray_count] for every `step`-th pixel of row `i`. `lane_distances` is scratch of shape
// [ray_count,kLanes].
template <class T>
void march_row(const T* image, Size size, int i, int step, const Buffer<Ray>& rays, float* lane_distances,
               float* out) {
  const int64_t ray_count = rays.size();
  const int outputs_per_vector = ceil_div(kLanes, step);
  const Ints is_on_grid = get_lane_indices() % step == 0;
  for (int j = 0; j < size.width;) {
    if (!image[int64_t{i} * size.width + j]) {
      j += step;
      out += ray_count;
      continue;
    }
    const RayMarcher<T> ray_marcher(image, size, i, j);
    const Ints inside = is_on_grid & ray_marcher.get_foreground_mask();
    for (int64_t k = 0; k < ray_count; ++k) {
      store(lane_distances + k * kLanes, ray_marcher.march(inside, rays[k]));
    }
    for (int n = 0; n < outputs_per_vector; ++n, j += step, out += ray_count) {
      if (!inside[n * step]) continue;
      for (int64_t k = 0; k < ray_count; ++k) out[k] = lane_distances[k * kLanes + n * step];
    }
  }
}

}  // namespace

Buffer<float> ray_directions(int64_t ray_count) {
  Buffer<float> directions(2 * ray_count);
  const float angle_step = 2 * M_PI / ray_count;
  for (int64_t k = 0; k < ray_count; ++k) {
    directions[2 * k] = std::sin(k * angle_step);
    directions[2 * k + 1] = std::cos(k * angle_step);
  }
  return directions;
}

void star_dist(const Tensor& labels, int itemsize, Size grid, const Tensor& distances) {
  const Size size{int(labels.size[1]), int(labels.size[2])};
  const int64_t row_count = distances.size[1], ray_count = distances.size[3],
                row_length = distances.size[2] * ray_count;
  const Buffer<float> directions = ray_directions(ray_count);
  Buffer<Ray> rays(ray_count);
  for (int64_t k = 0; k < ray_count; ++k) new (&rays[k]) Ray(directions[2 * k], directions[2 * k + 1], size);
  visit_labels(labels, itemsize, [&](auto* images) {
    // Large chunks keep threads from faulting on the same huge page.
    const int64_t count = labels.size[0] * row_count;
    const int64_t grain =
        clamp(count / 32, compute_grain(1 << 12, row_length), compute_grain(1 << 19, row_length));
    parallel_for<Buffer<float>>(count, grain, [&](int64_t n, Buffer<float>& lane_distances) {
      march_row(images + n / row_count * size.area(), size, n % row_count * grid.height, grid.width, rays,
                lane_distances.resize(ray_count * kLanes), distances.as<float>() + n * row_length);
    });
  });
}

}  // namespace cpseg::cpu
