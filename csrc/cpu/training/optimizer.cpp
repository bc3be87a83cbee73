// The gradient norm, and Muon with Newton-Schulz iterations on the Gram matrix.
//
// An iteration replaces X by P X, where P = a I + b G + c G^2 and G = X X^T. It therefore replaces G by
// P G P, so all iterations run on square matrices, and only their product is applied to X.
#include <algorithm>

#include "cpu/common/parallel.h"
#include "cpu/training/kernels.h"
#include "cpu/training/matmul.h"

namespace cpseg::cpu {
namespace {

constexpr float kA = 3.4445f, kB = -4.775f, kC = 2.0315f;
constexpr float kMinNorm = 1e-7f;
constexpr int kChunkColumns = 64;

struct RowBlock {
  float* weight;
  const float* gradient;
  float* momentum;
  int rows, columns;
  float step_size;

  int64_t estimate_cost() const { return int64_t{rows} * rows * (columns + 10 * rows); }
};

class BlockUpdater {
 public:
  void update(const RowBlock& block, float momentum, float decay, int iteration_count) {
    rows_ = block.rows;
    stride_ = round_up_to_lanes(rows_);
    const int square_size = rows_ * stride_, chunk_size = kChunkColumns * stride_;
    const int total_size = 4 * square_size + 2 * chunk_size;
    gram_ = resize_aligned(memory_, total_size);
    std::fill_n(gram_, total_size, 0.f);
    polynomial_ = gram_ + square_size;
    product_ = polynomial_ + square_size;
    temporary_ = product_ + square_size;
    chunk_ = temporary_ + square_size;
    chunk_output_ = chunk_ + chunk_size;

    const float norm = compute_normalized_gram(block, momentum);
    iterate(iteration_count);
    const Floats factor = splat<Floats>(-block.step_size / norm);
    for (int column = 0; column < block.columns; column += kChunkColumns) {
      const int width = load_directions<false>(block, column, momentum);
      Matmul{product_,      stride_,       1,     chunk_, kChunkColumns,
             chunk_output_, kChunkColumns, rows_, rows_,  round_up_to_lanes(width)}
          .run();
      for (int row = 0; row < rows_; ++row) {
        float* weight = block.weight + int64_t{row} * block.columns + column;
        for_each_vector(width, [&](int i, auto lanes) {
          const Floats update = load_floats(chunk_output_ + row * kChunkColumns + i);
          store_floats(weight + i, multiply_add(factor, update, decay * load_floats(weight + i, lanes)),
                       lanes);
        });
      }
    }
  }

 private:
  // Writes the Nesterov directions from `column` on to `chunk_`, and returns the number of columns.
  template <bool kUpdateMomentum>
  int load_directions(const RowBlock& block, int column, float momentum) {
    const int width = minimum(kChunkColumns, block.columns - column);
    for (int row = 0; row < rows_; ++row) {
      const int64_t start = int64_t{row} * block.columns + column;
      for_each_vector(width, [&](int i, auto lanes) {
        __builtin_prefetch(block.gradient + start + i + kChunkColumns, 0, 2);
        __builtin_prefetch(block.momentum + start + i + kChunkColumns, 0, 2);
        if (!kUpdateMomentum) __builtin_prefetch(block.weight + start + i, 0, 2);
        const Floats gradient = load_floats(block.gradient + start + i, lanes);
        Floats average = load_floats(block.momentum + start + i, lanes);
        if (kUpdateMomentum) {
          average = multiply_add(1 - momentum, gradient - average, average);
          store_floats(block.momentum + start + i, average, lanes);
        }
        store(chunk_ + row * kChunkColumns + i, multiply_add(momentum, average - gradient, gradient));
      });
    }
    return width;
  }

  // Sets `gram_` to that of the directions over their Frobenius norm, and returns the norm.
  float compute_normalized_gram(const RowBlock& block, float momentum) {
    for (int column = 0; column < block.columns; column += kChunkColumns) {
      const int width = load_directions<true>(block, column, momentum);
      for (int i = 0; i < width; ++i) {
        for (int row = 0; row < rows_; ++row)
          chunk_output_[i * stride_ + row] = chunk_[row * kChunkColumns + i];
      }
      Matmul{chunk_,  kChunkColumns, 1,     chunk_output_, stride_, gram_,
             stride_, rows_,         width, stride_,       true,    true}
          .run();
    }
    float trace = 0;
    for (int i = 0; i < rows_; ++i) trace += gram_[i * stride_ + i];
    const float norm = maximum(kMinNorm, std::sqrt(trace)), scale = 1 / (norm * norm);
    for (int i = 0; i < rows_; ++i) {
      for (int j = 0; j <= i; ++j) gram_[j * stride_ + i] = gram_[i * stride_ + j] *= scale;
    }
    return norm;
  }

  // Sets `product_` to the product of every iteration's P.
  void iterate(int iteration_count) {
    for (int iteration = 0; iteration < iteration_count; ++iteration) {
      multiply(gram_, gram_, polynomial_);
      for (int i = 0; i < rows_ * stride_; ++i) polynomial_[i] = kB * gram_[i] + kC * polynomial_[i];
      for (int i = 0; i < rows_; ++i) polynomial_[i * stride_ + i] += kA;
      if (iteration) {
        multiply(polynomial_, product_, temporary_);
        std::swap(product_, temporary_);
      } else {
        std::copy_n(polynomial_, rows_ * stride_, product_);
      }
      if (iteration + 1 < iteration_count) {
        multiply(gram_, polynomial_, temporary_);
        multiply(polynomial_, temporary_, gram_);
      }
    }
  }

  void multiply(const float* a, const float* b, float* c) const {
    Matmul{a, stride_, 1, b, stride_, c, stride_, rows_, rows_, stride_}.run();
  }

  Buffer<float> memory_;
  int rows_, stride_;
  float *gram_, *polynomial_, *product_, *temporary_;  // [rows_,stride_]
  float *chunk_, *chunk_output_;                       // [rows_,kChunkColumns], or its transpose
};

int64_t count_elements(const Tensor& tensor) {
  // Sizes past the last dimension are 0. Callers pass no empty tensor.
  int64_t count = 1;
  for (const int64_t size : tensor.size) count *= maximum<int64_t>(size, 1);
  return count;
}

}  // namespace

double compute_total_norm(const std::vector<Tensor>& tensors) {
  constexpr int64_t kChunkSize = 1 << 12;
  std::vector<double> sums(tensors.size());
  parallel_for(tensors.size(), 1, [&](int64_t n) {
    const int64_t count = count_elements(tensors[n]);
    for (int64_t start = 0; start < count; start += kChunkSize) {
      Floats sum{};
      for_each_vector(minimum(kChunkSize, count - start), [&](int i, auto lanes) {
        const Floats values = load_floats(tensors[n].as<float>() + start + i, lanes);
        sum = multiply_add(values, values, sum);
      });
      sums[n] += sum_lanes(sum);
    }
  });
  double total = 0;
  for (const double sum : sums) total += sum;
  return std::sqrt(total);
}

void muon_step(const std::vector<Tensor>& weights, const std::vector<Tensor>& gradients,
               const std::vector<Tensor>& momenta, float momentum, float decay, float update_rms,
               int iteration_count, int max_block_rows) {
  std::vector<RowBlock> blocks;
  for (size_t n = 0; n < weights.size(); ++n) {
    const int rows = weights[n].size[0], columns = count_elements(weights[n]) / rows;
    const int block_rows = ceil_div(rows, ceil_div(rows, max_block_rows));
    for (int row = 0; row < rows; row += block_rows) {
      const int64_t offset = int64_t{row} * columns;
      const int row_count = minimum(block_rows, rows - row);
      blocks.push_back({weights[n].as<float>() + offset, gradients[n].as<float>() + offset,
                        momenta[n].as<float>() + offset, row_count, columns,
                        update_rms * std::sqrt(float(maximum(row_count, columns)))});
    }
  }
  std::sort(blocks.begin(), blocks.end(),
            [](const RowBlock& a, const RowBlock& b) { return a.estimate_cost() > b.estimate_cost(); });
  parallel_for<BlockUpdater>(blocks.size(), 1, [&](int64_t i, BlockUpdater& updater) {
    updater.update(blocks[i], momentum, decay, iteration_count);
  });
}

}  // namespace cpseg::cpu
