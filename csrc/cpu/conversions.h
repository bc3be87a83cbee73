// CPU only: conversions between label images, RLEs and polygons, and measurements of RLEs.
#pragma once

#include <tuple>

#include "core/polygons.h"
#include "core/tensor.h"
#include "cpu/raster/rle.h"

namespace cpseg::cpu {

// labels [H,W], contiguous integers of `itemsize` bytes -> one mask for each nonzero value, and those values
// in ascending order. A uint64 value is returned as the int64 with the same bits.
std::pair<RleBuffers, Buffer<int64_t>> encode_label_image(const Tensor& labels, int itemsize, bool is_signed);

// labels [H,W] int32 is uninitialized. Mask n is written as n + 1; where masks overlap, the first wins.
void decode_label_image(const RLE& rle, const Tensor& labels);

// -> coordinates, part_starts, instance_starts and holes. If `tolerance` is 0, every ring is simple.
using PolygonBuffers = std::tuple<Buffer<double>, Buffer<int64_t>, Buffer<int64_t>, Buffer<bool>>;
PolygonBuffers rle_to_polygons(const RLE& rle, double tolerance);

// matrices [N,2,3] float64, with any strides -> the transformed points [V,2], flattened.
Buffer<double> transform_polygons(const Polygons& polygons, const Tensor& matrices);

// -> [N,2] as (x, y), flattened. An empty mask has NaN.
Buffer<double> rle_centroids(const RLE& rle);

// image [C,H,W] has any strides; `kind` and `itemsize` are those of its NumPy dtype, which is an integer
// type, float32 or float64 -> the mean of each mask's finite values [N,C], flattened.
Buffer<double> rle_mean_intensities(const RLE& rle, const Tensor& image, char kind, int itemsize);

}  // namespace cpseg::cpu
