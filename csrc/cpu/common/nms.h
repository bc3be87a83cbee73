// Greedy non-maximum suppression that compares each candidate only with nearby kept items.
#pragma once

#include "core/tensor.h"
#include "cpu/common/parallel.h"
#include "cpu/geometry/box_grid.h"

namespace cpseg::cpu {

// Fills `kept` with entries of `order` [N]. `survives(rank, first, scratch)` tests a candidate against the
// kept items from index `first`. `keep(rank, scratch)` is called directly after a candidate passes its final
// test. Each thread processes chunks of `grain` candidates.
template <class Scratch = NoScratch, class Survives, class Keep>
void run_greedy_nms(const Tensor& order, int64_t grain, Buffer<int64_t>& kept, Survives survives, Keep keep) {
  Buffer<bool> is_candidate;
  Scratch scratch;
  // Each round tests a batch of candidates in parallel against the items kept in earlier rounds, then
  // resolves the remaining candidates serially.
  for (int64_t start = 0, size; start < order.size[0]; start += size) {
    size = minimum(clamp<int64_t>(start / 8, 32, 4096), order.size[0] - start);
    const int64_t previous_kept_count = kept.size();
    is_candidate.resize(size);
    parallel_for<Scratch>(size, grain, [&](int64_t n, Scratch& thread_scratch) {
      is_candidate[n] = !previous_kept_count || survives(start + n, 0, thread_scratch);
    });
    for (int64_t n = 0; n < size; ++n) {
      if (!is_candidate[n] || !survives(start + n, previous_kept_count, scratch)) continue;
      keep(start + n, scratch);
      kept.push_back(order.as<int64_t>()[start + n]);
    }
  }
}

// NMS for items bounded by `boxes`, with `labels` [N] or None. Calls `is_duplicate(n, kept, intersection)`
// only for pairs of the same class whose boxes intersect.
template <class IsDuplicate>
Buffer<int64_t> run_box_filtered_nms(const std::vector<Box>& boxes, const Tensor& order, const Tensor& labels,
                                     int64_t grain, IsDuplicate is_duplicate) {
  const int64_t *sorted_indices = order.as<int64_t>(), *classes = labels.as<int64_t>();
  BoxGrid grid = BoxGrid::create_for_boxes(boxes);
  Buffer<int64_t> kept;
  const auto has_area = [](const Box& box) { return box.width() > 0 && box.height() > 0; };
  const auto survives = [&](int64_t rank, int64_t first, NoScratch) {
    const int64_t n = sorted_indices[rank];
    return !has_area(boxes[n]) ||
           !grid.any_intersecting(boxes[n], first, [&](int64_t kept_index, const Box& intersection) {
             return (!classes || classes[n] == classes[kept[kept_index]]) &&
                    is_duplicate(n, kept[kept_index], intersection);
           });
  };
  run_greedy_nms(order, grain, kept, survives, [&](int64_t rank, NoScratch) {
    if (has_area(boxes[sorted_indices[rank]])) grid.add(boxes[sorted_indices[rank]], kept.size());
  });
  return kept;
}

}  // namespace cpseg::cpu
