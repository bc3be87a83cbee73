// Kernels that only cpseg_fast.compat's pycocotools API uses.
#include "cpu/kernels.h"

namespace cpseg::cpu {
namespace {

// Merges masks [first, last) by divide and conquer, so each bound is processed O(log N) times.
Bounds merge_range(const RLE& rle, int64_t first, int64_t last, bool intersect) {
  const int64_t middle = (first + last) / 2;
  Bounds left, right, result;
  const auto merge_half = [&](int64_t begin, int64_t end, Bounds& storage) {
    return end - begin == 1 ? rle[begin]
           : begin == end   ? rle[first]
                            : RleMask(storage = merge_range(rle, begin, end, intersect));
  };
  const RleMask a = merge_half(first, middle, left), b = merge_half(middle, last, right);
  int64_t* out = result.reserve_additional(a.size() + b.size());
  const int64_t *p = a.begin, *q = b.begin;
  bool was_inside = false;
  while (p < a.end && q < b.end) {
    const int64_t position = *out = minimum(*p, *q);
    p += *p == position;
    q += *q == position;
    const bool is_inside = ((p - a.begin) & 1) + ((q - b.begin) & 1) > intersect;
    out += is_inside != was_inside;
    was_inside = is_inside;
  }
  if (!intersect) out = std::copy(q, b.end, std::copy(p, a.end, out));
  result.set_end(out);
  return result;
}

}  // namespace

RleBuffers merge_rle(const RLE& rle, bool intersect) {
  return build_rle_batch(
      1, 1, [&](int64_t, NoScratch, Bounds& bounds) { bounds = merge_range(rle, 0, rle.count, intersect); });
}

void decode_columns(const RLE& rle, const Tensor& masks) {
  parallel_for(rle.count, compute_dense_grain(rle.size), [&](int64_t n) {
    uint8_t* pixels = masks.as<uint8_t>() + n * rle.size.area();
    const RleMask mask = rle[n];
    for (const int64_t* run = mask.begin; run < mask.end; run += 2)
      memset(pixels + run[0], 1, run[1] - run[0]);
  });
}

void box_iou(const Tensor& a, const Tensor& b, const Tensor& crowd, const Tensor& ious) {
  const int64_t count = a.size[0];
  parallel_for(b.size[0], compute_grain(1 << 14, count), [&](int64_t j) {
    const double *box_b = b.as<double>() + 4 * j, x = box_b[0], y = box_b[1], w = box_b[2], h = box_b[3];
    const bool is_crowd = crowd && crowd.as<bool>()[j];
    const double* boxes_a = a.as<double>();
    double* out = ious.as<double>() + j * count;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      const double width = minimum(boxes_a[4 * i] + boxes_a[4 * i + 2], x + w) - maximum(boxes_a[4 * i], x);
      const double height =
          minimum(boxes_a[4 * i + 1] + boxes_a[4 * i + 3], y + h) - maximum(boxes_a[4 * i + 1], y);
      const double area_a = boxes_a[4 * i + 2] * boxes_a[4 * i + 3], intersection = width * height;
      out[i] =
          minimum(width, height) > 0 ? intersection / (is_crowd ? area_a : area_a + w * h - intersection) : 0;
    }
  });
}

}  // namespace cpseg::cpu
