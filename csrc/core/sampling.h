// The sampling rule of all ops: bilinear, with half-pixel centers, in float32, along x and then along y.
#pragma once

#include "core/polygons.h"

namespace cpseg {

// The mapping from canvas pixels to map cells along one axis.
struct Axis {
  float scale;       // cells per pixel
  float offset;      // in cells
  float origin = 0;  // in pixels. Subtracted before scaling, which keeps box-relative positions accurate.
};

// A pixel is foreground if its sample exceeds `threshold`.
struct Sampling {
  Axis y, x;
  float threshold;
};

// The two cells that a pixel interpolates along one axis. `weight` is the weight of `upper`.
struct Tap {
  int lower, upper;
  float weight;
};

CPSEG_INLINE Tap compute_tap(int pixel, Axis axis, int cell_count) {
  const float position =
      clamp((pixel + 0.5f - axis.origin) * axis.scale - 0.5f + axis.offset, 0.0f, float(cell_count - 1));
  const int lower = int(position);
  return {lower, minimum(lower + 1, cell_count - 1), position - lower};
}

// Prevents infinite logits from producing NaN in interpolation. NaN maps to the lower bound.
template <class Real>
CPSEG_INLINE Real clamp_logit(Real logit) {
  return clamp(logit, splat<Real>(-1e30f), splat<Real>(1e30f));
}

// For `weight` in [0, 1) the result stays within [a, b]. If both cells are on the same side of the threshold,
// so is every pixel between them.
template <class Real, class Weight>
CPSEG_INLINE Real interpolate_delta(Real a, Real b_minus_a, Weight weight) {
  return a + weight * b_minus_a;
}

template <class Real, class Weight>
CPSEG_INLINE Real interpolate(Real a, Real b, Weight weight) {
  return interpolate_delta(a, b - a, weight);
}

// Contours with a box side below `min_size` are not fused, because the semantic map is too coarse for them.
CPSEG_INLINE bool should_fuse(const Box& box, double min_size) {
  return minimum(box.width(), box.height()) >= min_size;
}

}  // namespace cpseg
