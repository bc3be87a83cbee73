// A task is a band of kBandHeight rows of one image. It packs the band into tiles of one vector's width, and
// evaluates all instances that overlap a tile while the tile is in the L1 cache. Each (instance, band) pair
// has its own partial sums, which are added in band order, so no result depends on the thread count.
#include "cpu/prototype_mask_loss.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/common/buffer.h"
#include "cpu/common/sigmoid_loss.h"
#include "cpu/mask_head/tensor_row.h"

namespace cpseg::cpu {
namespace {

// With AVX-512 and 32 channels, a tile and its gradient take 24 KB.
constexpr int kBandHeight = 6;

// A half-open range of rows and columns.
struct Window {
  int left = 0, top = 0, right = 0, bottom = 0;

  int get_first_band() const { return top / kBandHeight; }
  int get_end_band() const { return ceil_div(bottom, kBandHeight); }
};

// Returns the cells whose centers lie in box `n`. The window is all zeros if there are none.
Window compute_window(const Tensor& boxes, int64_t n, Size size) {
  int bounds[4];
  for (int side = 0; side < 4; ++side) {
    const double coordinate = load_as_double(boxes, 4 * n + side);
    if (std::isnan(coordinate)) return {};
    bounds[side] = int(clamp<double>(std::ceil(coordinate - 0.5), 0, side % 2 ? size.height : size.width));
  }
  if (bounds[0] >= bounds[2] || bounds[1] >= bounds[3]) return {};
  return {bounds[0], bounds[1], bounds[2], bounds[3]};
}

// The instances of each band, and the index of each (instance, band) pair's partial sums.
struct BandIndex {
  int band_count;                                    // per image
  std::vector<Window> windows;                       // [N]
  std::vector<int64_t> pair_starts;                  // [N + 1]
  std::vector<int64_t> task_starts, task_instances;  // [B * band_count + 1], [pairs]

  BandIndex(const Tensor& prototypes, const Tensor& boxes, const int64_t* image_index)
      : band_count(ceil_div(int(prototypes.size[2]), kBandHeight)),
        windows(boxes.size[0]),
        pair_starts(boxes.size[0] + 1),
        task_starts(prototypes.size[0] * band_count + 1) {
    const auto for_each_task = [&](int64_t n, auto body) {
      for (int band = windows[n].get_first_band(); band < windows[n].get_end_band(); ++band)
        body(image_index[n] * band_count + band);
    };
    for (int64_t n = 0; n < boxes.size[0]; ++n) {
      windows[n] = compute_window(boxes, n, {int(prototypes.size[2]), int(prototypes.size[3])});
      pair_starts[n + 1] = pair_starts[n] + windows[n].get_end_band() - windows[n].get_first_band();
      for_each_task(n, [&](int64_t task) { ++task_starts[task]; });
    }
    // Counting sort: the ends of the tasks' ranges decrease to their starts.
    std::partial_sum(task_starts.begin(), task_starts.end(), task_starts.begin());
    task_instances.resize(pair_starts.back());
    for (int64_t n = boxes.size[0] - 1; n >= 0; --n)
      for_each_task(n, [&](int64_t task) { task_instances[--task_starts[task]] = n; });
  }
};

// One instance's cells in one tile: the lanes of `in_window` in `row_count` rows.
struct Overlap {
  int64_t instance, pair, image;
  int top, left, row_count;
  Ints in_window;
  const float* coefficients;
  const Floats* cells;  // channel c of row `top + r` is at [c * kBandHeight + r]
  Floats* grad_cells;   // with the same layout; null in the forward pass
};

struct BandScratch {
  std::vector<Floats> cells, grad_cells, sums;
};

// Calls `body(rows)` with `row_count` as a compile-time constant.
template <int kRows = kBandHeight, class Body>
CPSEG_INLINE void visit_row_count(int row_count, Body body) {
  if (row_count == kRows) return body(std::integral_constant<int, kRows>());
  if constexpr (kRows > 1) visit_row_count<kRows - 1>(row_count, body);
}

// Adds the sum of the lanes of `vectors[i]` to lane i of `output`, for i < kLanes. Overwrites `vectors`.
CPSEG_INLINE void accumulate_lane_sums(Floats* vectors, float* output) {
  const Ints even_lanes = 2 * get_lane_indices();
#pragma GCC unroll 4
  for (int count = kLanes / 2; count > 0; count /= 2) {
    CPSEG_UNROLLED_FOR (i, count) {
      const Floats a = vectors[2 * i], b = vectors[2 * i + 1];
      vectors[i] = __builtin_shuffle(a, b, even_lanes) + __builtin_shuffle(a, b, even_lanes + 1);
    }
  }
  store(output, load<Floats>(output) + vectors[0]);
}

// Returns which of kLanes labels equal `label`.
CPSEG_INLINE Ints find_foreground(const int64_t* labels, int64_t label) {
  using Longs = int64_t __attribute__((vector_size(kVectorBytes)));
  const Longs low = load<Longs>(labels) == label, high = load<Longs>(labels + kLanes / 2) == label;
  return __builtin_shuffle(Ints(low), Ints(high), 2 * get_lane_indices());
}

// Returns which of kLanes bytes of a mask are nonzero. GCC would widen them in several 128-bit steps.
CPSEG_INLINE Ints find_foreground(const uint8_t* mask, int64_t) {
#if defined(__AVX512F__)
  return Ints(_mm512_cvtepu8_epi32(load<__m128i>(mask))) != 0;
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(mask))) != 0;
#else
  return Ints{mask[0], mask[1], mask[2], mask[3]} != 0;
#endif
}

class PrototypeLoss {
 public:
  PrototypeLoss(const Tensor& prototypes, const Tensor& coefficients, const Tensor& boxes,
                const Tensor& image_index, const Tensor& targets, const Tensor& target_index,
                bool is_label_image)
      : prototypes_(prototypes),
        targets_(targets),
        target_index_(target_index.as<int64_t>()),
        is_label_image_(is_label_image),
        count_(coefficients.size[0]),
        channels_(prototypes.size[1]),
        height_(int(prototypes.size[2])),
        width_(int(prototypes.size[3])),
        index_(prototypes, boxes, image_index.as<int64_t>()),
        coefficients_(count_ * channels_) {
    visit_floats(coefficients, [&](auto* data) {
      for (int64_t i = 0; i < count_ * channels_; ++i) coefficients_[i] = to_float(data[i]);
    });
  }

  void compute_loss(float* loss) const {
    std::vector<double> partial_sums(index_.pair_starts.back());
    for_each_overlap(Tensor(), [&](const Overlap& overlap, auto rows, BandScratch&) {
      partial_sums[overlap.pair] += sum_cross_entropy<rows>(overlap);
    });
    for (int64_t n = 0; n < count_; ++n) {
      loss[n] = float(std::accumulate(partial_sums.begin() + index_.pair_starts[n],
                                      partial_sums.begin() + index_.pair_starts[n + 1], 0.0));
    }
  }

  void compute_gradients(const Tensor& grad, const Tensor& grad_prototypes,
                         const Tensor& grad_coefficients) const {
    const int64_t pitch = ceil_div<int64_t>(channels_, kLanes) * kLanes;
    std::vector<float> partial_sums(index_.pair_starts.back() * pitch);
    for_each_overlap(grad_prototypes, [&](const Overlap& overlap, auto rows, BandScratch& scratch) {
      scratch.sums.resize(pitch);
      backpropagate<rows>(overlap, grad.as<float>()[overlap.instance * grad.stride[0]], scratch.sums.data());
      for (int64_t c = 0; c < channels_; c += kLanes)
        accumulate_lane_sums(&scratch.sums[c], &partial_sums[overlap.pair * pitch + c]);
    });
    visit_floats(grad_coefficients, [&](auto* output) {
      for (int64_t n = 0; n < count_; ++n) {
        for_each_vector(int(channels_), [&](int c, auto lanes) {
          Floats sum{};
          for (int64_t pair = index_.pair_starts[n]; pair < index_.pair_starts[n + 1]; ++pair)
            sum += load<Floats>(&partial_sums[pair * pitch + c]);
          store_floats(output + n * channels_ + c, sum, lanes);
        });
      }
    });
  }

 private:
  // Calls `body(overlap, rows, scratch)` for each instance and tile that overlap. Unless `grad_prototypes` is
  // None, it receives the sums that `body` accumulates in `overlap.grad_cells`.
  template <class Body>
  void for_each_overlap(const Tensor& grad_prototypes, Body body) const {
    const int64_t tile_size = channels_ * kBandHeight, band_size = tile_size * ceil_div(width_, kLanes);
    const int64_t task_count = int64_t(index_.task_starts.size()) - 1;
    const int64_t grain = compute_grain(1 << 14, tile_size * width_);
    parallel_for<BandScratch>(task_count, grain, [&](int64_t task, BandScratch& scratch) {
      [[maybe_unused]] const FlushSubnormals flush;
      const int64_t image = task / index_.band_count;
      const int band = int(task % index_.band_count), band_top = band * kBandHeight;
      const int band_bottom = minimum(band_top + kBandHeight, height_);
      const int64_t* const begin = index_.task_instances.data() + index_.task_starts[task];
      const int64_t* const end = index_.task_instances.data() + index_.task_starts[task + 1];

      // Calls `visit(row, offset)` for each channel's rows in the band, with their offsets in a tile.
      const auto for_each_row = [&](const Tensor& maps, int left, auto visit) {
        for (int64_t c = 0; c < channels_; ++c) {
          const int64_t offset = image * maps.stride[0] + c * maps.stride[1] + left * maps.stride[3];
          for (int i = band_top; i < band_bottom; ++i)
            visit(TensorRow(maps, 2, offset, i), c * kBandHeight + i - band_top);
        }
      };

      int first_column = width_, end_column = 0;
      for (const int64_t* n = begin; n < end; ++n) {
        first_column = minimum(first_column, index_.windows[*n].left / kLanes * kLanes);
        end_column = maximum(end_column, index_.windows[*n].right);
      }
      if (begin < end) {
        scratch.cells.resize(band_size);
        Tensor columns = prototypes_;
        columns.size[3] = end_column - first_column;
        Floats* const first_tile = scratch.cells.data() + first_column / kLanes * tile_size;
        for_each_row(columns, first_column,
                     [&](const TensorRow& row, int64_t offset) { row.read(first_tile + offset, tile_size); });
      }
      if (grad_prototypes) scratch.grad_cells.assign(band_size, Floats{});

      for (int left = first_column; left < end_column; left += kLanes) {
        const Ints column = left + get_lane_indices();
        for (const int64_t* n = begin; n < end; ++n) {
          const Window& window = index_.windows[*n];
          if (window.right <= left || window.left >= left + kLanes) continue;
          const int top = maximum(window.top, band_top);
          const int64_t offset = channels_ ? left / kLanes * tile_size + top - band_top : 0;
          const Overlap overlap{*n,
                                index_.pair_starts[*n] + band - window.get_first_band(),
                                image,
                                top,
                                left,
                                minimum(window.bottom, band_bottom) - top,
                                (column >= window.left) & (column < window.right),
                                coefficients_.begin() + *n * channels_,
                                scratch.cells.data() + offset,
                                grad_prototypes ? scratch.grad_cells.data() + offset : nullptr};
          visit_row_count(overlap.row_count, [&](auto rows) { body(overlap, rows, scratch); });
        }
      }

      if (grad_prototypes) {
        for_each_row(grad_prototypes, 0, [&](const TensorRow& row, int64_t offset) {
          row.write(scratch.grad_cells.data() + offset, tile_size);
        });
      }
    });
  }

  template <int kRows>
  CPSEG_INLINE void compute_logits(const Overlap& overlap, Floats* logits) const {
    CPSEG_UNROLLED_FOR (r, kRows) logits[r] = Floats{};
    for (int64_t c = 0; c < channels_; ++c) {
      CPSEG_UNROLLED_FOR (r, kRows)
        logits[r] = multiply_add(overlap.coefficients[c], overlap.cells[c * kBandHeight + r], logits[r]);
    }
  }

  template <int kRows>
  CPSEG_INLINE float sum_cross_entropy(const Overlap& overlap) const {
    Floats targets[kRows], logits[kRows], sum{};
    load_targets(overlap, targets);
    compute_logits<kRows>(overlap, logits);
    CPSEG_UNROLLED_FOR (r, kRows) {
      const SigmoidTerms terms(logits[r], targets[r]);
      sum += terms.cross_entropy;
    }
    return sum_lanes(select_or_zero(overlap.in_window, sum));
  }

  // Adds to `overlap.grad_cells`, and sets `sums[c]` to the per-lane gradient of coefficient c. Lanes outside
  // the window are masked in both factors of each product, because 0 * NaN would corrupt the gradients.
  template <int kRows>
  CPSEG_INLINE void backpropagate(const Overlap overlap, float grad, Floats* sums) const {
    Floats targets[kRows], grad_logits[kRows];
    load_targets(overlap, targets);
    compute_logits<kRows>(overlap, grad_logits);
    CPSEG_UNROLLED_FOR (r, kRows) {
      const SigmoidTerms terms(grad_logits[r], targets[r]);
      const Floats grad_logit = terms.is_positive ? -terms.error_prob : terms.error_prob;
      grad_logits[r] = select_or_zero(overlap.in_window, grad * grad_logit);
    }
    for (int64_t c = 0, channels = channels_; c < channels; ++c) {
      const Floats coefficient = select_or_zero(overlap.in_window, splat<Floats>(overlap.coefficients[c]));
      Floats sum{};
      CPSEG_UNROLLED_FOR (r, kRows) {
        Floats& grad_cell = overlap.grad_cells[c * kBandHeight + r];
        sum = multiply_add(grad_logits[r], overlap.cells[c * kBandHeight + r], sum);
        grad_cell = multiply_add(grad_logits[r], coefficient, grad_cell);
      }
      sums[c] = select_or_zero(overlap.in_window, sum);
    }
  }

  // Sets `targets[r]` to 1 in the foreground lanes of row `overlap.top + r`, and to 0 in the others.
  __attribute__((noinline)) void load_targets(const Overlap& overlap, Floats* targets) const {
    const int64_t target = target_index_[overlap.instance], step = targets_.stride[2];
    const int64_t offset = (is_label_image_ ? overlap.image : target) * targets_.stride[0] +
                           overlap.top * targets_.stride[1] + overlap.left * step;
    const int lane_count = minimum(kLanes, width_ - overlap.left);
    const auto load_rows = [&](const auto* row) {
      for (int r = 0; r < overlap.row_count; ++r) {
        const auto* cells = row + r * targets_.stride[1];
        std::decay_t<decltype(*row)> gathered[kLanes];
        if (step != 1 || lane_count < kLanes) {
          CPSEG_NO_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
            gathered[lane] = cells[minimum(lane, lane_count - 1) * step];
          }
          cells = gathered;
        }
        targets[r] = select_or_zero(find_foreground(cells, target), splat<Floats>(1.0f));
      }
    };
    if (is_label_image_) return load_rows(targets_.as<int64_t>() + offset);
    load_rows(targets_.as<uint8_t>() + offset);
  }

  const Tensor &prototypes_, &targets_;
  const int64_t* const target_index_;
  const bool is_label_image_;
  const int64_t count_, channels_;
  const int height_, width_;
  const BandIndex index_;
  const Buffer<float> coefficients_;
};

}  // namespace

void prototype_mask_loss(const Tensor& prototypes, const Tensor& coefficients, const Tensor& boxes,
                         const Tensor& image_index, const Tensor& targets, const Tensor& target_index,
                         bool is_label_image, const Tensor& loss) {
  PrototypeLoss(prototypes, coefficients, boxes, image_index, targets, target_index, is_label_image)
      .compute_loss(loss.as<float>());
}

void prototype_mask_loss_backward(const Tensor& grad, const Tensor& prototypes, const Tensor& coefficients,
                                  const Tensor& boxes, const Tensor& image_index, const Tensor& targets,
                                  const Tensor& target_index, bool is_label_image,
                                  const Tensor& grad_prototypes, const Tensor& grad_coefficients) {
  PrototypeLoss(prototypes, coefficients, boxes, image_index, targets, target_index, is_label_image)
      .compute_gradients(grad, grad_prototypes, grad_coefficients);
}

}  // namespace cpseg::cpu
