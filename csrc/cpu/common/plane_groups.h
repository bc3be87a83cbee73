#pragma once

#include <algorithm>
#include <vector>

#include "core/tensor.h"

namespace cpseg::cpu {

// Groups input rows by the (image, class) plane of a [B,C,h,w] map that they write, so that each plane is
// written by one thread.
class PlaneGroups {
 public:
  PlaneGroups(const Tensor& labels, const Tensor& image_index, int64_t class_count) : rows_(labels.size[0]) {
    for (int64_t n = 0; n < labels.size[0]; ++n)
      rows_[n] = {image_index.as<int64_t>()[n] * class_count + labels.as<int64_t>()[n], n};
    if (!std::is_sorted(rows_.begin(), rows_.end())) std::sort(rows_.begin(), rows_.end());
    for (size_t i = 0; i <= rows_.size(); ++i)
      if (i == 0 || i == rows_.size() || rows_[i].first != rows_[i - 1].first) starts_.push_back(i);
  }

  int64_t group_count() const { return starts_.size() - 1; }  // number of non-empty planes
  int64_t get_plane_index(int64_t group) const { return rows_[starts_[group]].first; }

  template <class Visit>
  void for_each_row(int64_t group, Visit visit) const {
    for (size_t i = starts_[group]; i < starts_[group + 1]; ++i) visit(rows_[i].second);
  }

 private:
  std::vector<std::pair<int64_t, int64_t>> rows_;  // plane and row
  std::vector<size_t> starts_;
};

}  // namespace cpseg::cpu
