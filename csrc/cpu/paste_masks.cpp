// A box-relative mask is a map with a border of zeros, sampled with a scale and an origin of its own.
#include "cpu/kernels.h"
#include "cpu/raster/dense_rasterizer.h"
#include "cpu/raster/sampling.h"

namespace cpseg::cpu {
namespace {

struct Scratch {
  MapSampler sampler;
  Buffer<float> padded_mask;
};

// Along one axis: the mapping to the padded mask's cells, and the pixels [first, end) that can be set.
struct Placement {
  Axis axis{};
  int first = 0, end = 0;
};

struct MaskPaster {
  const Tensor &probabilities, &boxes;
  float threshold;
  bool integer_boxes;
  Size size;

  // `axis` is 0 for x and 1 for y, and `extent` is the canvas's length along it.
  template <class Real>
  Placement compute_placement(int64_t n, int axis, int extent) const {
    constexpr Real kMaxCoordinate = 1 << 20;
    Real low = load_as_double(boxes, n * boxes.stride[0] + axis * boxes.stride[1]);
    Real high = load_as_double(boxes, n * boxes.stride[0] + (axis + 2) * boxes.stride[1]);
    if (!(std::isfinite(low) && std::isfinite(high) && low < high && low < extent && high > 0)) return {};
    low = maximum(low, -kMaxCoordinate);
    high = minimum(high, kMaxCoordinate);

    const Real side = probabilities.size[1];
    Axis mapping;
    Real first, end;
    if (integer_boxes) {  // The box grows by the border, and its corners are truncated to inclusive pixels.
      const Real center = (high + low) * Real(0.5), radius = (high - low) * Real(0.5) * ((side + 2) / side);
      first = std::trunc(center - radius);
      end = std::trunc(center + radius) + 1;
      mapping = {float(side + 2) / float(end - first), 0, float(first)};
    } else {  // Samples are nonzero up to half a cell outside the box.
      const Real cell_size = (high - low) / side;
      first = threshold < 0 ? 0 : std::floor(low - cell_size);
      end = threshold < 0 ? extent : std::ceil(high + cell_size);
      mapping = {float(side) / float(high - low), 1, float(low)};
    }
    return {mapping, int(maximum<Real>(first, 0)), int(minimum<Real>(end, extent))};
  }

  void operator()(int64_t n, Scratch& scratch, Bounds& bounds) const {
    const auto place_axis = [&](int axis, int extent) {
      return boxes.dtype == DType::kOther ? compute_placement<double>(n, axis, extent)
                                          : compute_placement<float>(n, axis, extent);
    };
    const Placement x = place_axis(0, size.width), y = place_axis(1, size.height);
    const PixelBox window{x.first, y.first, x.end, y.end};
    if (window.empty()) return;

    const int side = int(probabilities.size[1]), pitch = side + 2;
    if (!scratch.padded_mask.size())
      std::fill_n(scratch.padded_mask.resize(int64_t{pitch} * pitch), int64_t{pitch} * pitch, 0.0f);
    float* cells = scratch.padded_mask.begin();
    copy_cells(probabilities, n, {0, 0, side, side}, cells + pitch + 1, pitch);
    scratch.sampler.threshold_tile({cells, pitch, 0, 0, {pitch, pitch}}, {y.axis, x.axis, threshold}, window,
                                   size.height, bounds);
  }
};

}  // namespace

RleBuffers paste_masks_rle(const Tensor& probabilities, const Tensor& boxes, float threshold,
                           bool integer_boxes, Size size) {
  return build_rle_batch<Scratch>(boxes.size[0], 4,
                                  MaskPaster{probabilities, boxes, threshold, integer_boxes, size});
}

void paste_masks(const Tensor& probabilities, const Tensor& boxes, float threshold, bool integer_boxes,
                 const Tensor& masks) {
  const Size size{int(masks.size[1]), int(masks.size[2])};
  rasterize_dense<Scratch>(masks, MaskPaster{probabilities, boxes, threshold, integer_boxes, size});
}

}  // namespace cpseg::cpu
