// Batch normalization in training mode, fused with the ReLU that follows it.
#include <numeric>

#include "cpu/common/parallel.h"
#include "cpu/common/simd.h"
#include "cpu/training/kernels.h"

namespace cpseg::cpu {
namespace {

// A channels-last tensor as rows of `period` values, a multiple of both the channel count and kLanes. Value
// i of a row belongs to channel `i % channel_count`. Chunks of rows are independent of the thread count, so
// sums are too.
struct ChannelLayout {
  int channel_count, period;
  int64_t pixel_count, chunk_size, chunk_count;

  explicit ChannelLayout(const Tensor& x)
      : channel_count(x.size[1]), period(std::lcm(channel_count, kLanes)) {
    period *= ceil_div(4 * kLanes, period);
    pixel_count = x.size[0] * x.size[2] * x.size[3];
    chunk_size = period * maximum(16, (1 << 14) / period);
    chunk_count = ceil_div(pixel_count * channel_count, chunk_size);
  }

  // Returns a row of `get_value(channel)`.
  template <class GetValue>
  std::vector<float> make_row(GetValue get_value) const {
    std::vector<float> row(period);
    for (int i = 0; i < period; ++i) row[i] = i < channel_count ? get_value(i) : row[i - channel_count];
    return row;
  }

  // Calls `body(chunk, offset, i, lanes)` for the vector at `offset` in the tensor and `i` in its row.
  template <class Body>
  void for_each(Body body) const {
    // With a static schedule, the second pass finds each thread's values in its own cache.
#pragma omp parallel for schedule(static) num_threads(thread_count) if (chunk_count > 1)
    for (int64_t chunk = 0; chunk < chunk_count; ++chunk) {
      const Body local_body = body;  // a copy, whose captures no store can alias
      const int row_size = period;
      const int64_t end = minimum((chunk + 1) * chunk_size, pixel_count * channel_count);
      for (int64_t start = chunk * chunk_size; start < end; start += row_size) {
        for_each_vector(minimum<int64_t>(row_size, end - start),
                        [&](int i, auto lanes) { local_body(chunk, start + i, i, lanes); });
      }
    }
  }

  // Returns [2,C]: the sums by channel of the pair of vectors that `get_terms(offset, i, lanes)` returns.
  template <class GetTerms>
  std::vector<double> sum_pairs(GetTerms get_terms) const {
    std::vector<float> partial_sums(chunk_count * 2 * period);
    for_each([get_terms, data = partial_sums.data(), period = period](int64_t chunk, int64_t offset, int i,
                                                                      auto lanes) {
      const auto [first, second] = get_terms(offset, i, lanes);
      float* sums = data + 2 * chunk * period + i;
      store_floats(sums, load_floats(sums) + first, lanes);
      store_floats(sums + period, load_floats(sums + period) + second, lanes);
    });
    std::vector<double> totals(2 * channel_count);
    for (int64_t row = 0; row < 2 * chunk_count; ++row) {
      for (int start = 0; start < period; start += channel_count) {
        for (int c = 0; c < channel_count; ++c)
          totals[row % 2 * channel_count + c] += partial_sums[row * period + start + c];
      }
    }
    return totals;
  }
};

struct Terms {
  Floats first, second;
};

// The rows of `normalized = (x - mean) * scale + bias`.
struct AffineRows {
  std::vector<float> mean, scale, bias;

  AffineRows(const ChannelLayout& layout, const Tensor& weight, const Tensor& biases, const float* statistics)
      : mean(layout.make_row([&](int c) { return statistics[c]; })),
        scale(layout.make_row(
            [&](int c) { return weight.as<float>()[c] * statistics[layout.channel_count + c]; })),
        bias(layout.make_row([&](int c) { return biases.as<float>()[c]; })) {}

  // Returns a function from (x, index in the row) to the centered and the normalized values.
  auto make_normalizer() const {
    return [mean = mean.data(), scale = scale.data(), bias = bias.data()](Floats x, int i) {
      const Floats centered = x - load_floats(mean + i);
      return Terms{centered, multiply_add(centered, load_floats(scale + i), load_floats(bias + i))};
    };
  }
};

}  // namespace

void batch_norm_relu(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& running_mean,
                     const Tensor& running_var, double momentum, double eps, const Tensor& statistics,
                     const Tensor& out) {
  const ChannelLayout layout(x);
  const int channel_count = layout.channel_count;
  const double count = layout.pixel_count;
  visit_floats(x, [&](auto* values) {
    // Moments about one of the values do not cancel when the mean is far from zero.
    const auto* center = values + layout.pixel_count / 3 * channel_count;
    const auto pivots = layout.make_row([&](int c) { return to_float(center[c]); });
    const auto sums = layout.sum_pairs([values, pivots = pivots.data()](int64_t offset, int i, auto lanes) {
      const Floats difference = load_floats(values + offset, lanes) - load_floats(pivots + i);
      return Terms{difference, difference * difference};
    });
    for (int c = 0; c < channel_count; ++c) {
      const double shift = sums[c] / count, mean = pivots[c] + shift;
      const double variance = maximum(0.0, sums[channel_count + c] / count - shift * shift);
      statistics.as<float>()[c] = mean;
      statistics.as<float>()[channel_count + c] = 1 / std::sqrt(variance + eps);
      float &average_mean = running_mean.as<float>()[c], &average_variance = running_var.as<float>()[c];
      average_mean += momentum * (mean - average_mean);
      average_variance += momentum * (variance * count / (count - 1) - average_variance);
    }
    const AffineRows rows(layout, weight, bias, statistics.as<float>());
    auto* output = static_cast<decltype(values)>(out.data);
    layout.for_each([=, normalize = rows.make_normalizer()](int64_t, int64_t offset, int i, auto lanes) {
      const Floats normalized = normalize(load_floats(values + offset, lanes), i).second;
      store_floats(output + offset, maximum(Floats{}, normalized), lanes);
    });
  });
}

void batch_norm_relu_backward(const Tensor& grad, const Tensor& x, const Tensor& weight, const Tensor& bias,
                              const Tensor& statistics, const Tensor& grad_x, const Tensor& grad_weight,
                              const Tensor& grad_bias) {
  const ChannelLayout layout(x);
  const int channel_count = layout.channel_count;
  const AffineRows rows(layout, weight, bias, statistics.as<float>());
  const float* inverse_std = statistics.as<float>() + channel_count;
  visit_floats(x, [&](auto* values) {
    auto *gradients = static_cast<decltype(values)>(grad.data),
         *output = static_cast<decltype(values)>(grad_x.data);
    // Returns the gradient before the ReLU, and the centered input.
    const auto load_terms = [=, normalize = rows.make_normalizer()](int64_t offset, int i, auto lanes) {
      const auto [centered, normalized] = normalize(load_floats(values + offset, lanes), i);
      return Terms{select_or_zero(normalized > 0, load_floats(gradients + offset, lanes)), centered};
    };
    const auto sums = layout.sum_pairs([=](int64_t offset, int i, auto lanes) {
      const auto [gradient, centered] = load_terms(offset, i, lanes);
      return Terms{gradient, gradient * centered};
    });
    for (int c = 0; c < channel_count; ++c) {
      grad_bias.as<float>()[c] = sums[c];
      grad_weight.as<float>()[c] = sums[channel_count + c] * inverse_std[c];
    }
    const auto means = layout.make_row([&](int c) { return sums[c] / layout.pixel_count; });
    const auto projections = layout.make_row([&](int c) {
      return sums[channel_count + c] * inverse_std[c] * inverse_std[c] / layout.pixel_count;
    });
    layout.for_each([=, means = means.data(), projections = projections.data(), scale = rows.scale.data()](
                        int64_t, int64_t offset, int i, auto lanes) {
      const auto [gradient, centered] = load_terms(offset, i, lanes);
      const Floats residual =
          gradient - multiply_add(centered, load_floats(projections + i), load_floats(means + i));
      store_floats(output + offset, residual * load_floats(scale + i), lanes);
    });
  });
}

}  // namespace cpseg::cpu
