// Work partitioning for the mask heads. A task is a band of rows of one image, and runs that image's
// instances while the features are in cache. In the backward pass one task runs all of them, so no two
// threads accumulate into the same cell. Partial sums are reduced in an order independent of the thread
// count.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/common/buffer.h"
#include "cpu/common/parallel.h"
#include "cpu/common/simd_math.h"
#include "cpu/mask_head/network.h"
#include "cpu/mask_head/tensor_row.h"

namespace cpseg::cpu {

// Rows [first, last) of one image's features in float32, and their gradient.
class Band {
 public:
  int index, first, last, vector_count, strip_rows;

  // Loads the band, with `halo` (0 or 1) extra rows above and below.
  void read(const MaskHeads& heads, int64_t image, int halo) {
    channel_count_ = heads.channels();
    top_ = maximum(first - halo, 0);
    const int bottom = minimum(last + halo, heads.size().height);
    vector_count = ceil_div(heads.size().width, kLanes);
    strip_rows = std::clamp(kStripCells / (vector_count * kLanes) / 2 * 2, 1, last - first);
    features_.resize((bottom - top_) * row_size());
    for_each_row(heads.features, image, top_, bottom,
                 [&](const TensorRow& row, int64_t offset) { row.read(&features_[offset], pitch()); });
    strips_.clear();
    for (int i = top_, slot = 0; i < bottom; slot ^= 1) {
      const int rows =
          first <= i && i < last ? minimum(strip_rows, last - i) : 1;  // a halo row is a separate strip
      strips_.insert(strips_.end(), rows,
                     {i, rows, slot, view_channels(&features_[(i - top_) * row_size()], rows)});
      i += rows;
    }
  }

  const Strip& get_strip(int i) const { return strips_[i - top_]; }

  // Returns `count` zeroed vectors, valid until the next call.
  Floats* allocate_scratch(int64_t count) {
    scratch_.assign(count, Floats{});
    return scratch_.data();
  }

  void clear_gradient() { gradient_.assign((last - first) * row_size(), Floats{}); }
  Channels get_gradient(const Strip& strip) {
    return view_channels(&gradient_[(strip.first - first) * row_size()], strip.rows);
  }

  void write_gradient(const Tensor& output, int64_t image) {
    for_each_row(output, image, first, last,
                 [&](const TensorRow& row, int64_t offset) { row.write(&gradient_[offset], pitch()); });
  }

 private:
  // Large enough to amortize loop overhead, and small enough for the L1 cache.
  static constexpr int kStripCells = 208;

  Channels view_channels(Floats* data, int rows) const { return {data, channel_count_, rows * vector_count}; }
  int pitch() const { return Channels::compute_pitch(channel_count_); }
  int64_t row_size() const { return int64_t{vector_count} * pitch(); }

  // Calls `body(row, offset in the band)` for each channel of rows [top, bottom) of `maps` [B,C,h,w].
  template <class Body>
  void for_each_row(const Tensor& maps, int64_t image, int top, int bottom, Body body) const {
    for (int i = top; i < bottom; ++i)
      for (int c = 0; c < channel_count_; ++c)
        body(TensorRow(maps, 2, image * maps.stride[0] + c * maps.stride[1], i), (i - top) * row_size() + c);
  }

  int channel_count_, top_;
  std::vector<Floats> scratch_, features_, gradient_;
  std::vector<Strip> strips_;  // indexed by row
};

class BandScheduler {
 public:
  BandScheduler(const MaskHeads& heads, int halo)
      : heads_(heads),
        band_count_(select_band_count(heads.size(), halo)),
        halo_(halo),
        instances_(heads.features.size[0]) {
    for (int64_t n = 0; n < heads.count(); ++n)
      if (heads.get_weight(n) != 0) instances_[heads.image_index.as<int64_t>()[n]].push_back(n);
  }

  int band_count() const { return band_count_; }

  // Calls `body(band, n, network)` for every band of every instance that is not skipped.
  template <class Body>
  void forward(Body body) const {
    struct Group {
      int64_t image;
      const int64_t *begin, *end;
    };
    std::vector<Group>
        groups;  // without gradient accumulation, a band's instances can be split across threads
    for (int64_t image = 0; image < int64_t(instances_.size()); ++image) {
      const int64_t *instances = instances_[image].data(), size = instances_[image].size(),
                    group_count = ceil_div<int64_t>(size, 64);
      for (int64_t k = 0; k < group_count; ++k)
        groups.push_back(
            {image, instances + size * k / group_count, instances + size * (k + 1) / group_count});
    }
    for_each_band(groups.size(), [&](Band& band, int64_t job) {
      band.read(heads_, groups[job].image, halo_);
      MaskHeadForward network(heads_, band.strip_rows);
      std::for_each(groups[job].begin, groups[job].end, [&](int64_t n) {
        network.load_instance(n);
        body(band, n, network);
      });
    });
  }

  // Like forward(), with a MaskHeadBackward. `body` must backpropagate through every row of the band.
  template <class Body>
  void backward(const Tensor& grad_features, const Tensor& grad_params, Body body) const {
    const int64_t param_count = grad_params.size[1];
    Buffer<float> partial_sums(heads_.count() * band_count_ * param_count);
    for_each_band(instances_.size(), [&](Band& band, int64_t image) {
      band.read(heads_, image, halo_);
      band.clear_gradient();
      MaskHeadBackward network(heads_, band.strip_rows);
      for (const int64_t n : instances_[image]) {
        network.load_instance(n);
        body(band, n, network);
        network.store_gradient(&partial_sums[(n * band_count_ + band.index) * param_count]);
      }
      band.write_gradient(grad_features, image);
    });
    parallel_for(heads_.count(), 256, [&](int64_t n) {
      float* total = grad_params.as<float>() + n * param_count;
      std::fill_n(total, param_count, 0.0f);
      if (heads_.get_weight(n) == 0) return;
      for (int band = 0; band < band_count_; ++band)
        for (int64_t k = 0; k < param_count; ++k)
          total[k] += partial_sums[(n * band_count_ + band) * param_count + k];
    });
  }

 private:
  // Selects an even number of bands, tall enough to amortize the halo and the per-instance setup. Each band
  // stores partial sums for every instance, so the count is capped at 16.
  static int select_band_count(Size size, int halo) {
    const int rows = maximum(halo ? 24 : 12, 1536 / size.width);
    return std::min({2 * ceil_div(size.height, 2 * rows), 16, size.height});
  }

  // Calls `body(band, job)` for each band of each job < `job_count`.
  template <class Body>
  void for_each_band(int64_t job_count, Body body) const {
    const int64_t height = heads_.size().height;
    parallel_for<Band>(job_count * band_count_, 1, [&](int64_t item, Band& band) {
      [[maybe_unused]] const FlushSubnormals flush;
      band.index = int(item / job_count);
      band.first = int(height * band.index / band_count_);
      band.last = int(height * (band.index + 1) / band_count_);
      body(band, item % job_count);
    });
  }

  const MaskHeads& heads_;
  int band_count_, halo_;
  std::vector<std::vector<int64_t>> instances_;  // indexed by image
};

}  // namespace cpseg::cpu
