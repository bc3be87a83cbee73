// The CPU kernels of the contour model's fused losses. cpseg_fast/structures/model_losses.py documents the
// tensors, which are contiguous. Features, logits and their gradients have any floating-point type.
#pragma once

#include "core/tensor.h"

namespace cpseg::cpu {

// The fields of the Python class OutputLayerInputs.
struct OutputLayers {
  Tensor features, length_weight, length_bias, linear_weight, linear_bias, level_scales, level_strides,
      location_levels, valid, location_index;
};

// The fields of the Python class OutputLayerGradients.
struct OutputLayerGradients {
  Tensor features, length_weight, length_bias, linear_weight, linear_bias, level_scales;
};

// The fields of the Python class ContourLossInputs that the terms of the rows depend on.
struct ContourRows {
  Tensor quality_logits, predictions, valid, location_index, origins, target_distances, target_offsets;
  bool iou_quality;
  float offset_weight, semantic_margin, map_stride;
};

// -> predictions [M,K1+K2], raw_lengths [M,K1] and row_strides [M].
void output_layers(const OutputLayers& layers, const Tensor& predictions, const Tensor& raw_lengths,
                   const Tensor& row_strides);
void output_layers_backward(const Tensor& grad, const OutputLayers& layers, const Tensor& raw_lengths,
                            const Tensor& row_strides, const OutputLayerGradients& gradients);

// -> centerness [M], quality_targets [M], boxes [M,4] in cells of the map unless None, and sums [5]: the
// quality, distance and offset losses, the number of valid rows, and their centerness.
void contour_row_losses(const ContourRows& rows, const Tensor& centerness, const Tensor& quality_targets,
                        const Tensor& boxes, const Tensor& sums);

// grad_sums holds the gradients of the quality, distance and, if there are offsets, offset losses.
void contour_row_losses_backward(const Tensor& grad_sums, const ContourRows& rows, const Tensor& centerness,
                                 const Tensor& quality_targets, const Tensor& grad_quality_logits,
                                 const Tensor& grad_predictions);

}  // namespace cpseg::cpu
