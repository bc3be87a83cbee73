// CPU only: the overlapping pairs of two sets of masks or boxes, in time proportional to their number.
#pragma once

#include <tuple>

#include "core/tensor.h"
#include "cpu/raster/rle.h"

namespace cpseg::cpu {

// For P pairs: the index into `a`, which ascends, the index into `b`, and the IoU.
using OverlapBuffers = std::tuple<Buffer<int64_t>, Buffer<int64_t>, Buffer<double>>;

// The pairs whose IoU, as in mask_iou, is at least `min_iou` > 0. `crowd` [B] may be None. With int64
// `labels_a` [A] and `labels_b` [B], only pairs of equal labels count if `same_label`, or else `a` and `b`
// are one set, and the pairs are those of greedy NMS across labels: a kept mask, and each later mask that it
// suppresses.
OverlapBuffers find_mask_overlaps(const RLE& a, const RLE& b, const Tensor& labels_a, const Tensor& labels_b,
                                  bool same_label, const Tensor& crowd, double min_iou);

// The same for all pairs of float64 boxes [A,4] and [B,4] as (x, y, width, height), rounded as in
// pycocotools.
OverlapBuffers find_box_overlaps(const Tensor& a, const Tensor& b, const Tensor& crowd, double min_iou);

}  // namespace cpseg::cpu
