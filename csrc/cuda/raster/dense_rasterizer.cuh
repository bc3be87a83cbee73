// Dense masks. A block builds a tile of 32 rows as bits in shared memory, then writes each of its bytes once.
// Most tiles do not overlap their outline's box, and only write zeros.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/raster/edge_crossings.cuh"

namespace cpseg::cuda {

constexpr int kRasterizerWarps = 4, kTileColumns = 2048;
constexpr int kVectorBytes = sizeof(uint4);

// Expands the low four bits to four bytes.
CPSEG_DEVICE uint32_t expand_bits(uint32_t bits) { return (bits & 15) * 0x00204081 & 0x01010101; }

// A warp writes `length` bytes; the low 16 bits of `get_bits(i)` are those from byte i on. Stores are of 16
// aligned bytes, except for one instruction that covers both unaligned ends.
template <class GetBits>
CPSEG_DEVICE void write_row(uint8_t* row, int length, GetBits get_bits) {
  const int head = minimum(int(-reinterpret_cast<uintptr_t>(row) % kVectorBytes), length);
  const int tail = head + (length - head) / kVectorBytes * kVectorBytes;
  for (int i = head + get_lane_index() * kVectorBytes; i < tail; i += kWarpSize * kVectorBytes) {
    const uint32_t bits = get_bits(i);
    *reinterpret_cast<uint4*>(row + i) = {expand_bits(bits), expand_bits(bits >> 4), expand_bits(bits >> 8),
                                          expand_bits(bits >> 12)};
  }
  const int i = get_lane_index() < head ? get_lane_index() : tail + get_lane_index() - head;
  if (i < length) row[i] = get_bits(i) & 1;
}

template <class Outlines, class Filter>
__global__ void __launch_bounds__(kRasterizerWarps* kWarpSize, 4)
    rasterize_dense_kernel(const __grid_constant__ Outlines outlines, const __grid_constant__ Filter filter,
                           Size size, uint8_t* masks) {
  // The odd pitch avoids bank conflicts in a column of words, and allows reading one word past a row's end.
  __shared__ uint32_t tile[kBandRows][kTileColumns / kWarpSize + 1];

  const unsigned tile_count_x = ceil_div(size.width, kTileColumns),
                 tile_count_y = ceil_div(size.height, kBandRows);
  const int64_t instance = blockIdx.x / tile_count_x / tile_count_y;
  const int left = blockIdx.x % tile_count_x * kTileColumns,
            top = blockIdx.x / tile_count_x % tile_count_y * kBandRows;
  const int column_count = minimum(size.width - left, int{kTileColumns});
  const int row_count = minimum(size.height - top, int{kBandRows});
  uint8_t* const tile_origin = masks + instance * size.area() + int64_t{top} * size.width + left;

  const auto outline = outlines[instance];
  Box bounding_box = outline.compute_box();
  const auto pixel_filter = filter.bind(instance, bounding_box);
  const PixelBox box(bounding_box, size);
  if (!box.overlaps_rows(top, top + row_count) || !box.overlaps_columns(left, left + column_count)) {
    for (int row = get_warp_index(); row < row_count; row += kRasterizerWarps) {
      write_row(tile_origin + int64_t{row} * size.width, column_count, [](int) { return 0u; });
    }
    return;
  }

  for (int strip = get_warp_index(); strip * kWarpSize < column_count; strip += kRasterizerWarps) {
    const int first = left + strip * kWarpSize, column = first + get_lane_index();
    uint32_t bits = 0;
    if (box.overlaps_columns(first, first + kWarpSize)) {
      const Band band = scan_band<kRasterizerWarps>(outline, size, first, first + kWarpSize, column, top);
      bits = warp_transpose(pixel_filter.apply(band.pixels, column, top));
    }
    tile[get_lane_index()][strip] = bits;
  }
  __syncthreads();
  for (int row = get_warp_index(); row < row_count; row += kRasterizerWarps) {
    const uint32_t* words = tile[row];
    write_row(tile_origin + int64_t{row} * size.width, column_count, [words](unsigned i) {
      return __funnelshift_r(words[i / kWarpSize], words[i / kWarpSize + 1], i);
    });
  }
}

// `masks` is [N,H,W] and not empty.
template <class Filter>
void rasterize_dense(const LaunchContext& context, const Shapes& shapes, const Filter& filter,
                     const Tensor& masks) {
  const Size size{int(masks.size[1]), int(masks.size[2])};
  const int64_t tile_count =
      masks.size[0] * ceil_div(size.height, kBandRows) * ceil_div(size.width, kTileColumns);
  visit_outlines(shapes, [&](auto outlines) {
    launch_kernel(context, rasterize_dense_kernel<decltype(outlines), Filter>, tile_count,
                  kRasterizerWarps * kWarpSize, outlines, filter, size, masks.as<uint8_t>());
  });
}

}  // namespace cpseg::cuda
