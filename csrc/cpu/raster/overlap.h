// Intersection and IoU of run-length encoded masks.
#pragma once

#include "cpu/raster/rle.h"

namespace cpseg::cpu {

// A mask with its box and area, which reject most pairs before their runs are compared.
struct MaskStatistics {
  RleMask mask{nullptr, nullptr};
  PixelBox box;
  int64_t area;
};

inline std::vector<MaskStatistics> compute_mask_statistics(const RLE& rle) {
  std::vector<MaskStatistics> statistics(rle.count);
  parallel_for(rle.count, compute_grain(1 << 13, rle.get_mean_bound_count()), [&](int64_t n) {
    const RleMask mask = rle[n];
    statistics[n] = {mask, compute_bounding_box(mask, rle.size.height), compute_area(mask)};
  });
  return statistics;
}

CPSEG_INLINE int64_t compute_intersection_area(PixelBox a, PixelBox b) {
  const int width = minimum(a.x1, b.x1) - maximum(a.x0, b.x0),
            height = minimum(a.y1, b.y1) - maximum(a.y0, b.y0);
  return int64_t{maximum(width, 0)} * maximum(height, 0);
}

// Returns the first run that ends after `position`, by branch-free binary search.
CPSEG_INLINE const int64_t* find_run_after(RleMask mask, int64_t position) {
  const int64_t* run = mask.begin;
  int64_t run_count = mask.size() / 2;
  for (; run_count > 1; run_count -= run_count / 2)
    run += run[2 * (run_count / 2) - 1] <= position ? 2 * (run_count / 2) : 0;
  return run + (run[1] <= position ? 2 : 0);
}

// Returns the number of pixels in both masks. Neither mask may be empty.
inline int64_t compute_intersection_area(RleMask a, RleMask b) {
  int64_t intersection = 0;
  for (const int64_t *p = find_run_after(a, *b.begin), *q = find_run_after(b, *a.begin);
       p < a.end && q < b.end;) {
    const int64_t p_end = p[1], q_end = q[1];
    intersection += maximum<int64_t>(minimum(p_end, q_end) - maximum(p[0], q[0]), 0);
    p += 2 * (p_end <= q_end);
    q += 2 * (q_end <= p_end);
  }
  return intersection;
}

CPSEG_INLINE double compute_iou(int64_t intersection, const MaskStatistics& a, const MaskStatistics& b,
                                bool crowd = false) {
  return intersection ? double(intersection) / double(crowd ? a.area : a.area + b.area - intersection) : 0;
}

}  // namespace cpseg::cpu
