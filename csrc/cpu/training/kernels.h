// The CPU kernels of a training step. They have no counterpart in another backend, where PyTorch does their
// work. Tensors are float32 unless noted.
#pragma once

#include <vector>

#include "core/tensor.h"

namespace cpseg::cpu {

// x and out are channels-last [B,C,H,W] of one floating-point type; the others are [C]. Updates the running
// statistics, and writes the batch's mean and inverse standard deviation to `statistics` [2,C].
void batch_norm_relu(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& running_mean,
                     const Tensor& running_var, double momentum, double eps, const Tensor& statistics,
                     const Tensor& out);

// grad and grad_x have the type and layout of x.
void batch_norm_relu_backward(const Tensor& grad, const Tensor& x, const Tensor& weight, const Tensor& bias,
                              const Tensor& statistics, const Tensor& grad_x, const Tensor& grad_weight,
                              const Tensor& grad_bias);

// The weight gradient of a 3x3 convolution with stride 1 and padding 1: grad [B,O,H,W] and x [B,I,H,W] ->
// grad_weight [O,I,3,3], all channels-last.
void winograd_weight_backward(const Tensor& grad, const Tensor& x, const Tensor& grad_weight);

// The gradients of a convolution with a square kernel and zero padding. The 4-d tensors are channels-last.
// grad_x and grad_bias may be None. Images are divided among the threads.
void direct_conv_backward(const Tensor& grad, const Tensor& x, const Tensor& weight, int stride, int padding,
                          const Tensor& grad_x, const Tensor& grad_weight, const Tensor& grad_bias);

// Makes every thread of the OpenMP pool, which PyTorch shares, flush subnormals to zero, or restores its
// previous mode. `torch.set_flush_denormal` affects only the calling thread.
void set_flush_subnormals(bool is_enabled);

// Returns the Euclidean norm of all elements of `tensors`, which are dense in any order of dimensions.
double compute_total_norm(const std::vector<Tensor>& tensors);

// One Muon update of 4-d `weights`. A weight, its gradient and its momentum have the same dense layout, with
// dimension 0 outermost. Blocks of at most `max_block_rows` rows are orthogonalized independently. A weight
// is multiplied by `decay`, and its update has an RMS of about `update_rms`.
void muon_step(const std::vector<Tensor>& weights, const std::vector<Tensor>& gradients,
               const std::vector<Tensor>& momenta, float momentum, float decay, float update_rms,
               int iteration_count, int max_block_rows);

}  // namespace cpseg::cpu
