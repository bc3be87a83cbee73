// The fill rule for a warp: each lane computes a band of 32 rows of one column as the bits of a word. A
// crossing flips every bit from its row on, so crossings are neither stored nor sorted and have no limit.
#pragma once

#include "core/fill_rule.h"
#include "cuda/geometry/contour.cuh"

namespace cpseg::cuda {

constexpr int kBandRows = 32;

// The pixels [left, right) x [top, bottom) that an outline can set.
struct PixelBox {
  int left = 0, top = 0, right = 0, bottom = 0;

  CPSEG_DEVICE PixelBox(const Box& box, Size size) {
    if (box.empty()) return;
    left = to_pixel(to_subpixel(box.x0), size.width);
    right = to_pixel(to_subpixel(box.x1), size.width);
    top = to_pixel(to_subpixel(box.y0), size.height);
    bottom = to_pixel(to_subpixel(box.y1), size.height);
  }

  CPSEG_DEVICE bool empty() const { return left >= right || top >= bottom; }
  CPSEG_DEVICE bool overlaps_columns(int first, int end) const {
    return maximum(left, first) < minimum(right, end);
  }
  CPSEG_DEVICE bool overlaps_rows(int first, int end) const {
    return maximum(top, first) < minimum(bottom, end);
  }
};

// For each of 32 pixels, the number of parts that contain it less that of holes. Plane b holds bit b of each.
struct CoverageCounter {
  uint32_t planes[32] = {};

  CPSEG_DEVICE void add(uint32_t pixels, bool is_hole) {
    const uint32_t borrows = is_hole ? kFullMask : 0;
#pragma unroll
    for (int b = 0; b < 32; ++b) {
      const uint32_t carry = pixels & (planes[b] ^ borrows);
      planes[b] ^= pixels;
      pixels = carry;
    }
  }

  CPSEG_DEVICE uint32_t get_positive_bits() const {
    uint32_t nonzero = 0;
#pragma unroll
    for (int b = 0; b < 31; ++b) nonzero |= planes[b];
    return nonzero & ~planes[31];
  }
};

struct StagedEdge {
  Edge edge;
  int first_column, end_column;  // the columns that it crosses
  uint32_t part;
  bool is_hole;
};

struct Band {
  uint32_t pixels;
  int next_crossing;  // the first row below the band at which the column can change, or the canvas's height
};

// Warp collective. Each lane passes its own `column`, which lies in [left, right), and its own `top`.
// Each lane loads one edge and stages it in shared memory if it crosses those columns; all lanes then read
// the staged edges.
template <int kWarps, class AnyOutline>
CPSEG_DEVICE Band scan_band(const AnyOutline& outline, Size size, int left, int right, int column, int top) {
  __shared__ StagedEdge block_edges[kWarps][kWarpSize];
  StagedEdge* const staged_edges = block_edges[get_warp_index()];

  CoverageCounter coverage;
  Band band{0, size.height};  // `pixels` holds one part at a time
  uint32_t part = uint32_t(outline.first_part);
  bool is_hole = false;
  int64_t part_cursor = outline.first_part;
  for (int64_t base = outline.begin; base < outline.end; base += kWarpSize) {
    SubpixelPoint a{0, 0}, b{0, 0};
    if (base + get_lane_index() < outline.end) {
      const Segment segment = outline.get_edge(base + get_lane_index(), part_cursor);
      a = to_subpixel(segment.from);
      b = to_subpixel(segment.to);
    }
    const int first = to_pixel(minimum(a.x, b.x), size.width), end = to_pixel(maximum(a.x, b.x), size.width);
    const bool crosses = maximum(first, left) < minimum(end, right);
    const uint32_t crossing_lanes = ballot(crosses);
    if (crosses) {
      const int slot = __popc(crossing_lanes & ~(kFullMask << get_lane_index()));
      staged_edges[slot] = {Edge(a, b), first, end, uint32_t(part_cursor), outline.is_hole(part_cursor)};
    }
    __syncwarp();
    for (int slot = 0; slot < __popc(crossing_lanes); ++slot) {
      const StagedEdge& staged = staged_edges[slot];
      if constexpr (AnyOutline::kHasParts) {
        if (staged.part != part && band.pixels) {
          coverage.add(band.pixels, is_hole);
          band.pixels = 0;
        }
        part = staged.part;
        is_hole = staged.is_hole;
      }
      if (column < staged.first_column || column >= staged.end_column) continue;
      const int row = staged.edge.compute_crossing_row(column, size.height);
      if (row < top + kBandRows) {
        band.pixels ^= kFullMask << maximum(row - top, 0);
      } else {
        band.next_crossing = minimum(band.next_crossing, row);
      }
    }
    __syncwarp();
  }
  if constexpr (AnyOutline::kHasParts) {
    coverage.add(band.pixels, is_hole);
    band.pixels = coverage.get_positive_bits();
  }
  return band;
}

}  // namespace cpseg::cuda
