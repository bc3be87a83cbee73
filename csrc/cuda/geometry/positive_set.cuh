// The set of positive locations: a bitmap with counts per chunk and per image. Each target row finds its
// location by a rank query over these counts, which avoids a prefix sum launch.
#pragma once

#include "cuda/common/collectives.cuh"
#include "cuda/kernels.h"

namespace cpseg::cuda {

constexpr int kChunkSize = 512, kWordsPerChunk = kChunkSize / kWarpSize;

// Warp collective. Returns the entry that contains item `rank` and makes `rank` relative to that entry.
// Returns -1 if the total count is <= `rank`.
template <class GetCount>
CPSEG_DEVICE int64_t find_rank(int64_t entry_count, int& rank, GetCount get_count) {
  for (int64_t base = 0; base < entry_count; base += kWarpSize) {
    const int count = base + get_lane_index() < entry_count ? get_count(base + get_lane_index()) : 0;
    const int inclusive_sum = warp_inclusive_sum(count);
    if (const uint32_t lanes_past_rank = ballot(inclusive_sum > rank)) {
      rank -= broadcast_from_lane(inclusive_sum - count, find_lowest_bit(lanes_past_rank));
      return base + find_lowest_bit(lanes_past_rank);
    }
    rank -= broadcast_from_lane(inclusive_sum, kWarpSize - 1);
  }
  return -1;
}

struct PositiveSet {
  int64_t batch_size, location_count, chunk_count;  // the last two are per image
  int *image_counts, *chunk_counts;                 // [B], [B,chunk_count]
  uint32_t* words;                                  // [B,chunk_count,kWordsPerChunk]

  PositiveSet(const LaunchContext& context, int64_t image_count, int64_t locations_per_image)
      : batch_size(image_count),
        location_count(locations_per_image),
        chunk_count(ceil_div<int64_t>(locations_per_image, kChunkSize)),
        image_counts(context.allocate_workspace<int>(batch_size * (1 + chunk_count))),
        chunk_counts(image_counts + batch_size),
        words(context.allocate_workspace<uint32_t>(batch_size * chunk_count * kWordsPerChunk)) {}

  // Called by the whole grid, in a launch that precedes all other uses.
  CPSEG_DEVICE void clear() const {
    for (int64_t i = get_global_thread_index(); i < batch_size; i += int64_t{gridDim.x} * blockDim.x)
      image_counts[i] = 0;
  }

  // Block collective. Writes chunk `blockIdx.x`, with one thread per location.
  CPSEG_DEVICE void set_chunk(bool is_positive) const {
    const uint32_t word = ballot(is_positive);
    const int count = __syncthreads_count(is_positive);
    if (get_lane_index() == 0) words[get_global_thread_index() / kWarpSize] = word;
    if (threadIdx.x == 0) {
      chunk_counts[blockIdx.x] = count;
      atomicAdd(image_counts + blockIdx.x / chunk_count, count);
    }
  }

  // Called by a single thread.
  CPSEG_DEVICE void insert(int64_t image, int64_t location) const {
    atomicOr(words + image * chunk_count * kWordsPerChunk + location / kWarpSize, 1u << location % kWarpSize);
    atomicAdd(chunk_counts + image * chunk_count + location / kChunkSize, 1);
    atomicAdd(image_counts + image, 1);
  }

  // Warp collective. Returns the flat index of the positive location with this `rank`, or -1.
  CPSEG_DEVICE int64_t find_by_rank(int rank) const {
    const int64_t image = find_rank(batch_size, rank, [&](int64_t i) { return image_counts[i]; });
    if (image < 0) return -1;
    const int64_t chunk =
        find_rank(chunk_count, rank, [&](int64_t i) { return chunk_counts[image * chunk_count + i]; });
    const uint32_t* chunk_words = words + (image * chunk_count + chunk) * kWordsPerChunk;
    const int64_t word = find_rank(kWordsPerChunk, rank, [&](int64_t i) { return __popc(chunk_words[i]); });
    const int64_t bit =
        find_rank(kWarpSize, rank, [&](int64_t i) { return int(chunk_words[word] >> i & 1); });
    return image * location_count + chunk * kChunkSize + word * kWarpSize + bit;
  }
};

}  // namespace cpseg::cuda
