#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "core/base.h"

namespace cpseg::cpu {

// Selects the `k` largest of a stream of positive keys, in amortized constant time per key.
template <class Key>
class TopK {
 public:
  explicit TopK(int64_t k) : k_(k) {}

  // Keys <= cutoff() are not in the top k.
  Key cutoff() const { return cutoff_; }

  void push(Key key) {
    if (key <= cutoff_) return;
    keys_.push_back(key);
    if (int64_t(keys_.size()) >= 2 * k_) prune();
  }

  // Discards all but the `k` largest keys and updates the cutoff.
  void prune() {
    if (int64_t(keys_.size()) < k_) return;
    std::nth_element(keys_.begin(), keys_.begin() + k_ - 1, keys_.end(), std::greater<Key>());
    keys_.resize(k_);
    cutoff_ = keys_.back();
  }

  // Returns the top keys in descending order.
  const std::vector<Key>& sort_descending() {
    prune();
    std::sort(keys_.begin(), keys_.end(), std::greater<Key>());
    return keys_;
  }

 private:
  int64_t k_;
  Key cutoff_ = 0;
  std::vector<Key> keys_;
};

}  // namespace cpseg::cpu
