// The CPU kernels of `prototype_mask_loss`. The conventions of kernels.h apply.
#pragma once

#include "core/tensor.h"

namespace cpseg::cpu {

// prototypes [B,C,h,w] with any strides, coefficients [N,C], boxes [N,4] of any floating-point type,
// image_index [N], target_index [N] -> loss [N] float32. `targets` has any strides. It is int64 [B,h,w] if
// `is_label_image`, and bool [T,h,w] otherwise.
void prototype_mask_loss(const Tensor& prototypes, const Tensor& coefficients, const Tensor& boxes,
                         const Tensor& image_index, const Tensor& targets, const Tensor& target_index,
                         bool is_label_image, const Tensor& loss);

// grad [N] float32, with any stride -> grad_prototypes and grad_coefficients, in the dtypes of their primals.
void prototype_mask_loss_backward(const Tensor& grad, const Tensor& prototypes, const Tensor& coefficients,
                                  const Tensor& boxes, const Tensor& image_index, const Tensor& targets,
                                  const Tensor& target_index, bool is_label_image,
                                  const Tensor& grad_prototypes, const Tensor& grad_coefficients);

}  // namespace cpseg::cpu
