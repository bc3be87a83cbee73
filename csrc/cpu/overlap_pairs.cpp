#include "cpu/overlap_pairs.h"

#include "cpu/common/parallel.h"
#include "cpu/geometry/box_grid.h"
#include "cpu/raster/overlap.h"

namespace cpseg::cpu {
namespace {

constexpr int64_t kRowsPerChunk = 32;

struct Pair {
  int64_t first, second;
  double iou;
};

// Calls `compute_iou(i, j, intersection)` for each pair of intersecting boxes; if `is_serial`, in order of i.
template <class ComputeIou>
OverlapBuffers collect_overlaps(const std::vector<Box>& a, const std::vector<Box>& b, double min_iou,
                                ComputeIou compute_iou, bool is_serial = false) {
  const auto has_area = [](const Box& box) { return box.width() > 0 && box.height() > 0; };
  BoxGrid grid = BoxGrid::create_for_boxes(b);
  for (int64_t j = 0; j < int64_t(b.size()); ++j)
    if (has_area(b[j])) grid.add(b[j], j);

  const int64_t row_count = a.size();
  std::vector<Buffer<Pair>> chunks((row_count + kRowsPerChunk - 1) / kRowsPerChunk);
  const int64_t grain = is_serial ? chunks.size() + 1 : 1;
  parallel_for(chunks.size(), grain, [&](int64_t chunk) {
    for (int64_t i = chunk * kRowsPerChunk; i < minimum(row_count, (chunk + 1) * kRowsPerChunk); ++i) {
      if (!has_area(a[i])) continue;
      grid.any_intersecting(a[i], 0, [&](int64_t j, const Box& intersection) {
        if (const double iou = compute_iou(i, j, intersection); iou >= min_iou)
          chunks[chunk].push_back({i, j, iou});
        return false;
      });
    }
  });

  OverlapBuffers result;
  auto& [first, second, ious] = result;
  for (const Buffer<Pair>& chunk : chunks) {
    for (const Pair& pair : chunk) {
      first.push_back(pair.first);
      second.push_back(pair.second);
      ious.push_back(pair.iou);
    }
  }
  return result;
}

// Advances `p` and `q` over blocks in which the i-th runs of both masks end before the next runs of both
// start, and returns the intersection of those blocks. At least two runs of each mask remain.
CPSEG_INLINE int64_t intersect_paired_runs(const int64_t*& p, const int64_t* p_end, const int64_t*& q,
                                           const int64_t* q_end) {
  constexpr int kBlockLength = 16;  // bounds
  int64_t intersection = 0;
  for (; p_end - p > kBlockLength + 2 && q_end - q > kBlockLength + 2; p += kBlockLength, q += kBlockLength) {
    int64_t sum = 0, is_unpaired = 0;
#pragma omp simd reduction(+ : sum) reduction(| : is_unpaired)
    for (int i = 0; i < kBlockLength; ++i) {  // even i are runs, and odd i are the gaps after them
      const int64_t length = minimum(p[i + 1], q[i + 1]) - maximum(p[i], q[i]);
      sum += i % 2 ? 0 : maximum<int64_t>(length, 0);
      is_unpaired |= i % 2 ? length < 0 : 0;
    }
    if (is_unpaired) break;
    intersection += sum;
  }
  return intersection;
}

// Like compute_intersection_area(), but faster if runs pair up, as they do in the columns of two similar
// masks.
int64_t intersect_similar_masks(RleMask a, RleMask b) {
  constexpr int kMaxUnpairedCount = 16;  // runs, after which mispredicted branches would cost more
  const int64_t *p = find_run_after(a, *b.begin), *q = find_run_after(b, *a.begin);
  int64_t intersection = 0;
  for (int unpaired_count = 0; p + 2 < a.end && q + 2 < b.end && unpaired_count < kMaxUnpairedCount;) {
    if (p[2] >= q[1] && q[2] >= p[1]) intersection += intersect_paired_runs(p, a.end, q, b.end);
    intersection += maximum<int64_t>(minimum(p[1], q[1]) - maximum(p[0], q[0]), 0);
    if (__builtin_expect(p[2] >= q[1] && q[2] >= p[1], true)) {
      p += 2;
      q += 2;
    } else {
      (p[1] <= q[1] ? p : q) += 2;
      ++unpaired_count;
    }
  }
  return intersection +
         (p < a.end && q < b.end ? compute_intersection_area(RleMask{p, a.end}, RleMask{q, b.end}) : 0);
}

std::vector<Box> get_boxes(const std::vector<MaskStatistics>& masks) {
  std::vector<Box> boxes;
  for (const MaskStatistics& mask : masks)
    boxes.push_back({double(mask.box.x0), double(mask.box.y0), double(mask.box.x1), double(mask.box.y1)});
  return boxes;
}

std::vector<Box> read_coco_boxes(const Tensor& rows) {
  std::vector<Box> boxes;
  for (const double *row = rows.as<double>(), *end = row + 4 * rows.size[0]; row < end; row += 4)
    boxes.push_back({row[0], row[1], row[0] + row[2], row[1] + row[3]});
  return boxes;
}

}  // namespace

OverlapBuffers find_mask_overlaps(const RLE& a, const RLE& b, const Tensor& labels_a, const Tensor& labels_b,
                                  bool same_label, const Tensor& crowd, double min_iou) {
  const std::vector<MaskStatistics> rows = compute_mask_statistics(a);
  const bool is_same_set = a.bounds == b.bounds && a.starts == b.starts && a.count == b.count;
  const std::vector<MaskStatistics> columns = is_same_set ? rows : compute_mask_statistics(b);
  const bool suppresses = labels_a && !same_label;
  std::vector<bool> is_suppressed(suppresses ? maximum(a.count, b.count) : 0);
  const auto compute_pair_iou = [&](int64_t i, int64_t j, const Box& intersection) {
    if (labels_a) {
      const bool is_equal = labels_a.as<int64_t>()[i] == labels_b.as<int64_t>()[j];
      if (same_label ? !is_equal : is_equal || i > j || is_suppressed[i] || is_suppressed[j]) return 0.0;
    }
    // Areas and boxes bound the IoU, which rejects most pairs without comparing runs.
    const MaskStatistics &row = rows[i], &column = columns[j];
    const bool is_crowd = crowd && crowd.as<bool>()[j];
    const int64_t max_intersection = minimum(int64_t(intersection.area()), minimum(row.area, column.area));
    if (compute_iou(max_intersection, row, column, is_crowd) < min_iou) return 0.0;
    const double iou = compute_iou(intersect_similar_masks(row.mask, column.mask), row, column, is_crowd);
    if (suppresses && iou >= min_iou) is_suppressed[j] = true;
    return iou;
  };
  return collect_overlaps(get_boxes(rows), get_boxes(columns), min_iou, compute_pair_iou, suppresses);
}

OverlapBuffers find_box_overlaps(const Tensor& a, const Tensor& b, const Tensor& crowd, double min_iou) {
  const auto compute_pair_iou = [&](int64_t i, int64_t j, const Box& intersection) {
    const double *row = a.as<double>() + 4 * i, *column = b.as<double>() + 4 * j;
    const double area = row[2] * row[3], shared_area = intersection.area();
    return shared_area / (crowd.as<bool>()[j] ? area : area + column[2] * column[3] - shared_area);
  };
  return collect_overlaps(read_coco_boxes(a), read_coco_boxes(b), min_iou, compute_pair_iou);
}

}  // namespace cpseg::cpu
