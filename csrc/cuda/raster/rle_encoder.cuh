// The count-scan-write pipeline for RLE. Each instance has `slot_count` work items, each for one warp, whose
// lanes divide the columns of its box in order. A lane follows its columns from one crossing's band to the
// next. The kernel runs twice: it counts the bounds, then it adds up the preceding counts and writes them.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/raster/edge_crossings.cuh"

namespace cpseg::cuda {

constexpr int kEncoderWarps = 4;
// About the number of warps that an H100 holds. The limit also bounds the cost of adding up block counts.
constexpr int64_t kMaxEncoderWarps = 8192;

struct EncoderState {
  Size size;
  int slot_count;
  int64_t items_per_warp;                             // above 1 only if `slot_count` is 1
  int64_t *lane_counts, *warp_counts, *block_counts;  // bound counts: [items * 32], [warps], [blocks]
  int64_t *starts, *bounds, capacity;
};

// Converts pixels, given in column-major order, to the positions at which they change.
struct RunWriter {
  int64_t* bounds;  // null in the count pass
  int64_t count = 0;
  bool previous_pixel = false;

  // The low `row_count` bits of `pixels` start at `position`. With `skip_output`, only the state changes.
  CPSEG_DEVICE void add(uint32_t pixels, int row_count, int64_t position, bool skip_output) {
    uint32_t changes =
        skip_output ? 0 : (pixels ^ (pixels << 1 | previous_pixel)) & kFullMask >> (kBandRows - row_count);
    previous_pixel = pixels >> (row_count - 1) & 1;
    if (!bounds) {
      count += __popc(changes);
      return;
    }
    for (; changes; changes &= changes - 1) bounds[count++] = position + find_lowest_bit(changes);
  }
};

CPSEG_DEVICE int get_band_top(int row) { return row & -kBandRows; }

// Warp collective. Passes to `writer` the pixels of this lane's columns in work item `slot` of an instance.
template <class AnyOutline, class PixelFilter>
CPSEG_DEVICE void scan_columns(const AnyOutline& outline, const PixelFilter& filter, PixelBox box, Size size,
                               int slot, int slot_count, RunWriter& writer) {
  // The empty column at `box.right` ends a run that includes the last row.
  const int height = size.height,
            columns_per_lane = ceil_div(box.right + 1 - box.left, slot_count * kWarpSize);
  const int warp_left = box.left + slot * kWarpSize * columns_per_lane;
  if (box.empty() || warp_left > box.right) return;

  // Step -1 reads the last row of the previous column, from which a run can continue.
  for (int step = box.bottom == height ? -1 : 0; step < columns_per_lane; ++step) {
    const int left = warp_left + step, right = left + (kWarpSize - 1) * columns_per_lane + 1;
    const int column = left + get_lane_index() * columns_per_lane;
    const int64_t column_start = int64_t{column} * height;
    const bool skip_output = step < 0;
    int top = get_band_top(skip_output ? height - 1 : box.top);
    if (top > 0) writer.add(0, 1, column_start, skip_output);
    while (ballot(top < height)) {
      const Band band = scan_band<kEncoderWarps>(outline, size, left, right, column, top);
      if (top >= height) continue;
      // The outline is constant until the next crossing's band, so only a filter can change pixels there.
      const bool is_inside = band.pixels >> (kBandRows - 1);
      const int next_top =
          is_inside || band.next_crossing < height ? get_band_top(band.next_crossing) : height;
      const int end = is_inside && !filter.is_identity() ? next_top : top + kBandRows;
      for (uint32_t pixels = band.pixels; top < end; top += kBandRows, pixels = kFullMask) {
        writer.add(filter.apply(pixels, column, top), minimum(height - top, int{kBandRows}),
                   column_start + top, skip_output);
      }
      top = next_top;
    }
  }
}

// Warp collective. Returns the number of bounds of all the warps before this one.
CPSEG_DEVICE int64_t sum_preceding_counts(const EncoderState& state) {
  const int lane = get_lane_index();
  int64_t sum = lane < get_warp_index() ? state.warp_counts[blockIdx.x * kEncoderWarps + lane] : 0;
#pragma unroll 8
  for (unsigned block = lane; block < blockIdx.x; block += kWarpSize) sum += state.block_counts[block];
  return warp_reduce(sum, SumOp());
}

// Four blocks per multiprocessor leave enough registers to avoid spills.
template <class Outlines, class Filter>
__global__ void __launch_bounds__(kEncoderWarps* kWarpSize, 4)
    outline_rle_kernel(const __grid_constant__ Outlines outlines, const __grid_constant__ Filter filter,
                       const __grid_constant__ EncoderState state, bool is_writing) {
  const int64_t warp = get_global_thread_index() / kWarpSize, first_item = warp * state.items_per_warp;
  const int64_t end_item = minimum(first_item + state.items_per_warp, outlines.count * state.slot_count);
  const bool is_first_lane = get_lane_index() == 0;
  int64_t offset = 0;
  if (is_writing) {
    if (warp == 0 && is_first_lane) state.starts[0] = 0;
    const bool writes_starts = (first_item + 1) % state.slot_count == 0;
    if (!writes_starts && !state.warp_counts[warp]) return;
    offset = sum_preceding_counts(state);
  }

  for (int64_t item = first_item; item < end_item; ++item) {
    const int64_t instance = item / state.slot_count;
    const int slot = int(item - instance * state.slot_count);
    int64_t& lane_count = state.lane_counts[item * kWarpSize + get_lane_index()];
    RunWriter writer{nullptr};
    if (is_writing) {
      const int64_t count = lane_count, inclusive_sum = warp_inclusive_sum(count);
      const int64_t item_offset = offset;
      offset += broadcast_from_lane(inclusive_sum, kWarpSize - 1);
      if (slot == state.slot_count - 1 && is_first_lane) state.starts[instance + 1] = offset;
      if (offset == item_offset || offset > state.capacity) continue;
      writer.bounds = state.bounds + item_offset + inclusive_sum - count;
    }
    const auto outline = outlines[instance];
    Box bounding_box = outline.compute_box();
    const auto pixel_filter = filter.bind(instance, bounding_box);
    scan_columns(outline, pixel_filter, PixelBox(bounding_box, state.size), state.size, slot,
                 state.slot_count, writer);
    if (!is_writing) {
      lane_count = writer.count;
      offset += writer.count;
    }
  }
  if (is_writing) return;
  const int64_t warp_count = warp_reduce(offset, SumOp()), block_count = block_reduce(offset, SumOp());
  if (is_first_lane) state.warp_counts[warp] = warp_count;
  if (threadIdx.x == 0) state.block_counts[blockIdx.x] = block_count;
}

// See `rasterize_rle` in kernels.h.
template <class Filter>
void encode_outlines(const LaunchContext& context, const Shapes& shapes, const Filter& filter, Size size,
                     const Tensor& output) {
  visit_outlines(shapes, [&](auto outlines) {
    EncoderState state;
    state.size = size;
    state.slot_count = int(clamp<int64_t>(kMaxEncoderWarps / outlines.count, 1, size.width / kWarpSize + 1));
    const int64_t item_count = outlines.count * state.slot_count;
    state.items_per_warp = ceil_div(item_count, kMaxEncoderWarps);
    const int64_t block_count = ceil_div(item_count, state.items_per_warp * kEncoderWarps);
    state.lane_counts =
        context.allocate_workspace<int64_t>(item_count * kWarpSize + block_count * (kEncoderWarps + 1));
    state.warp_counts = state.lane_counts + item_count * kWarpSize;
    state.block_counts = state.warp_counts + block_count * kEncoderWarps;
    state.starts = output.as<int64_t>();
    state.bounds = state.starts + outlines.count + 1;
    state.capacity = output.size[0] - outlines.count - 1;
    for (const bool is_writing : {false, true}) {
      launch_kernel(context, outline_rle_kernel<decltype(outlines), Filter>, block_count,
                    kEncoderWarps * kWarpSize, outlines, filter, state, is_writing);
    }
  });
}

}  // namespace cpseg::cuda
