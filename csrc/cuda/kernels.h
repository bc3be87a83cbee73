// The CUDA backend: the core ops of cpu/kernels.h, with the same arguments after a LaunchContext. Every
// function only enqueues work. Indices and offsets are unchecked, so kernels skip those out of range.
#pragma once

#include <functional>
#include <string>

#include "core/assignment.h"
#include "core/sampling.h"

namespace cpseg::cuda {

// A stream of the current device, and an allocator of workspace memory that is ordered on that stream.
struct LaunchContext {
  void* stream;
  std::function<void*(int64_t bytes)> allocate;

  template <class T>
  T* allocate_workspace(int64_t count) const {
    return static_cast<T*>(allocate(count * int64_t{sizeof(T)}));
  }
};

// Either `polygons`, or `contours` [N,K,2] with any strides and floating-point dtype.
struct Shapes {
  bool has_contours = false;
  Polygons polygons = {};
  Tensor contours;
};

void polar_encode(const LaunchContext& context, const Polygons& polygons, const Tensor& origins,
                  const Tensor& instance, const Tensor& distances, const Tensor& offsets);

void polar_targets(const LaunchContext& context, const Polygons& polygons, const Tensor& labels,
                   const Tensor& image_index, const Tensor& crowd, const Pyramid& pyramid, double radius,
                   bool ensure_positive, const PolarTargets& out);

void polar_iou_loss(const LaunchContext& context, const Tensor& pred, const Tensor& target,
                    const Tensor& weight, const Tensor& avg_factor, float divisor, bool reduce,
                    const Tensor& loss);

void polar_iou_loss_backward(const LaunchContext& context, const Tensor& grad, const Tensor& pred,
                             const Tensor& target, const Tensor& weight, const Tensor& avg_factor,
                             float divisor, const Tensor& grad_pred);

void rasterize(const LaunchContext& context, const Shapes& shapes, const Tensor& masks);

void fuse_masks(const LaunchContext& context, const Shapes& shapes, const Tensor& labels,
                const Tensor& semantic, Sampling sampling, double min_size, const Tensor& masks);

// `output` is int64. It receives the RLE's N + 1 starts, followed by the bounds that fit. N is at least 1.
void rasterize_rle(const LaunchContext& context, const Shapes& shapes, Size size, const Tensor& output);

void fuse_masks_rle(const LaunchContext& context, const Shapes& shapes, const Tensor& labels,
                    const Tensor& semantic, Sampling sampling, double min_size, Size size,
                    const Tensor& output);

// Returns the number of kernels that this process has launched.
int64_t get_launch_count();

// Returns the CUDA runtime's error if the kernels cannot run on the current device, or else an empty string.
std::string get_device_error();

}  // namespace cpseg::cuda
