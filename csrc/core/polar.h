// Polar encoding of an outline for one ray and the sector that follows it. Points are relative to the origin.
#pragma once

#include "core/polygons.h"

namespace cpseg {

constexpr int kMaxRays = 360;
constexpr double kMinDistance = 1e-6;
constexpr double kPi = 3.14159265358979323846;

// For n >= 0, returns the m in [-d, d] with sin(90 degrees * m / d) == sin(90 degrees * n / d).
CPSEG_INLINE int fold_phase(int n, int d) {
  const int phase = (n + d) % (4 * d);
  return phase <= 2 * d ? phase - d : 3 * d - phase;
}

// Returns sin(90 degrees * n / d) for n >= 0. Range reduction to one quadrant makes the result exactly 0 or 1
// on the axes, and equal to the cosine on the diagonals, which pass exactly through pixel corners.
CPSEG_INLINE double compute_quarter_sine(int n, int d) { return std::sin(kPi / 2 * fold_phase(n, d) / d); }

template <class Real>
struct Direction {
  Real x, y;

  // Component of the point parallel to the direction.
  CPSEG_INLINE Real along(Real px, Real py) const { return px * x + py * y; }
  // Perpendicular component, positive toward larger angles.
  CPSEG_INLINE Real across(Real px, Real py) const { return px * y - py * x; }
};

// Ray k is half-step 2k, and the bisector of sector k is half-step 2k + 1.
CPSEG_INLINE Direction<double> compute_direction(int half_step, int ray_count) {
  return {compute_quarter_sine(2 * half_step, ray_count),
          compute_quarter_sine(2 * half_step + ray_count, ray_count)};
}

// Tracks the farthest intersection of one ray with a path. Adjacent edges use the same side test for their
// shared vertex, so no intersection is missed between them.
template <class Real>
struct RayProbe {
  Direction<Real> ray;
  Real max_distance{}, along{}, across{};

  CPSEG_INLINE void move_to(Real x, Real y) {
    along = ray.along(x, y);
    across = ray.across(x, y);
  }

  CPSEG_INLINE void line_to(Real x, Real y) {
    const Real along0 = along, across0 = across, zero{};
    move_to(x, y);
    const Real denominator = across0 - across;
    const Real fraction = across0 / (denominator == zero ? splat<Real>(1.0) : denominator);
    const Real crossing = along0 + fraction * (along - along0);
    max_distance = maximum(across0 * across <= zero ? crossing : zero, max_distance);
  }
};

// Tracks the farthest vertex within one sector.
template <class Real>
struct SectorProbe {
  Real max_squared_norm{}, x{}, y{};

  // `across_first` and `across_last` are the vertex's perpendicular components for the sector's two rays.
  CPSEG_INLINE void add(Real px, Real py, Real squared_norm, Real across_first, Real across_last) {
    const Real candidate = minimum(across_first, -across_last) >= Real{} ? squared_norm : Real{};
    const auto is_farther = candidate > max_squared_norm;
    max_squared_norm = maximum(candidate, max_squared_norm);
    x = is_farther ? px : x;
    y = is_farther ? py : y;
  }
};

struct PolarPoint {
  float distance, offset;
};

CPSEG_INLINE float clamp_ray_distance(double max_distance) {
  return float(maximum(max_distance, kMinDistance));
}

// Returns the angle in degrees, in [-45, 45], of a point at `distance`. Uses the arctangent series of the
// half angle, because atan2 does not vectorize.
CPSEG_INLINE float compute_small_angle(float across, float along, float distance) {
  const float t = across / (distance + along), u = t * t;
  const float tail = 1.0f / 9 - u * (1.0f / 11 - u * (1.0f / 13 - u * (1.0f / 15)));
  return float(360 / kPi) * t * (1 - u * (1.0f / 3 - u * (1.0f / 5 - u * (1.0f / 7 - u * tail))));
}

// Distance is convex along an edge, so a sector's farthest point is a vertex or lies on one of its rays.
CPSEG_INLINE PolarPoint compute_sector_point(double first_distance, double last_distance, double x, double y,
                                             Direction<double> bisector, float half_width) {
  const float first = float(first_distance), last = float(last_distance);
  const float vertex_distance = std::sqrt(float(x * x + y * y));
  const float angle =
      compute_small_angle(float(bisector.across(x, y)), float(bisector.along(x, y)), vertex_distance);
  const float boundary_distance = maximum(first, last),
              distance = maximum(vertex_distance, boundary_distance);
  const float boundary_offset = first >= last ? -half_width : half_width;
  const float offset =
      vertex_distance > boundary_distance ? clamp(angle, -half_width, half_width) : boundary_offset;
  return {maximum(distance, float(kMinDistance)), distance > float(kMinDistance) ? offset : 0.0f};
}

CPSEG_INLINE float compute_centerness(float min_distance, float max_distance) {
  return std::sqrt(min_distance / max_distance);
}

}  // namespace cpseg
