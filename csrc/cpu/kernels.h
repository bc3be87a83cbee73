// The CPU backend. Every backend provides these functions with these arguments. cpseg_fast/ops validates the
// arguments, including indices, and allocates the outputs. Tensors are contiguous unless noted.
#pragma once

#include "core/assignment.h"
#include "core/mask_heads.h"
#include "core/sampling.h"
#include "cpu/raster/rle.h"

namespace cpseg::cpu {

// origins [M,2] float64, instance [M] -> distances [M,rays], and offsets [M,rays] unless None.
void polar_encode(const Polygons& polygons, const Tensor& origins, const Tensor& instance,
                  const Tensor& distances, const Tensor& offsets);

// labels [N], image_index [N], crowd [N] bool or None. The pyramid has at least one location.
void polar_targets(const Polygons& polygons, const Tensor& labels, const Tensor& image_index,
                   const Tensor& crowd, const Pyramid& pyramid, double radius, bool ensure_positive,
                   const PolarTargets& out);

// pred and target [M,rays] of any floating-point types, weight [M] float32 or None -> loss [] if
// `reduce`, else [M]. A float32 scalar `avg_factor`, unless None, overrides `divisor`.
void polar_iou_loss(const Tensor& pred, const Tensor& target, const Tensor& weight, const Tensor& avg_factor,
                    float divisor, bool reduce, const Tensor& loss);

// grad [] or [M] float32, with any stride -> grad_pred, like pred.
void polar_iou_loss_backward(const Tensor& grad, const Tensor& pred, const Tensor& target,
                             const Tensor& weight, const Tensor& avg_factor, float divisor,
                             const Tensor& grad_pred);

// masks [N,H,W] is zero-initialized on this backend, and uninitialized on the others.
void rasterize(const Polygons& polygons, const Tensor& masks);
RleBuffers rasterize_rle(const Polygons& polygons, Size size);

// labels [N]; semantic [C,h,w] of any floating-point type, with any strides.
void fuse_masks(const Polygons& polygons, const Tensor& labels, const Tensor& semantic, Sampling sampling,
                double min_size, const Tensor& masks);
RleBuffers fuse_masks_rle(const Polygons& polygons, const Tensor& labels, const Tensor& semantic,
                          Sampling sampling, double min_size, Size size);

// masks [N,H,W] bool or uint8, with any strides.
RleBuffers encode_rle(const Tensor& masks);

// logits [N,h,w]; boxes [N,4] or None. Both have any strides and floating-point type, boxes float64 too.
RleBuffers logits_to_rle(const Tensor& logits, const Tensor& boxes, Sampling sampling, Size size);
void logits_to_masks(const Tensor& logits, const Tensor& boxes, Sampling sampling, const Tensor& masks);

// prototypes [C,h,w], on this backend float32 with a last stride of 1; coefficients [N,C] and boxes [N,4]
// with any strides and floating-point type.
RleBuffers prototypes_to_rle(const Tensor& prototypes, const Tensor& coefficients, const Tensor& boxes,
                             Sampling sampling, Size size);
void prototypes_to_masks(const Tensor& prototypes, const Tensor& coefficients, const Tensor& boxes,
                         Sampling sampling, const Tensor& masks);

// probabilities [N,m,m] and boxes [N,4] with any strides and floating-point type. A pixel must exceed
// `threshold`. `integer_boxes` selects torchvision's convention.
RleBuffers paste_masks_rle(const Tensor& probabilities, const Tensor& boxes, float threshold,
                           bool integer_boxes, Size size);
void paste_masks(const Tensor& probabilities, const Tensor& boxes, float threshold, bool integer_boxes,
                 const Tensor& masks);

// a and b have the same size and are not empty; crowd [B] bool or None -> ious [A,B] float64.
void mask_iou(const RLE& a, const RLE& b, const Tensor& crowd, const Tensor& ious);

// order [N] sorts the masks by descending score; labels [N] or None -> the kept indices, in that order.
Buffer<int64_t> mask_nms(const RLE& masks, const Tensor& order, const Tensor& labels, double threshold);

// The gradients of features [B,C,h,w] have the features' type, and both have any strides. grad [N,h,w]
// has any strides too, and it and logits [N,h,w] any floating-point type.
void dynamic_mask_head(const MaskHeads& heads, const Tensor& logits);
void dynamic_mask_head_backward(const MaskHeads& heads, const Tensor& grad, const Tensor& grad_features,
                                const Tensor& grad_params);

// targets [T,upsample*h,upsample*w] bool with any strides, target_index [N] -> loss [N], and its numerator
// and denominator in sums [N,2], which the backward pass reads. grad [N] is float32.
void dynamic_mask_dice_loss(const MaskHeads& heads, const Tensor& targets, const Tensor& target_index,
                            int upsample, const Tensor& loss, const Tensor& sums);
void dynamic_mask_dice_loss_backward(const MaskHeads& heads, const Tensor& targets,
                                     const Tensor& target_index, int upsample, const Tensor& sums,
                                     const Tensor& grad, const Tensor& grad_features,
                                     const Tensor& grad_params);

// heatmaps [B,5,C,H,W] is not empty and has a last stride of 1; it and offsets [B,4,2,H,W] or None have any
// floating-point type and other strides -> points [B,D,4,2], scores and labels [B,D], which are
// initialized to the padding values.
void extreme_decode(const Tensor& heatmaps, const Tensor& offsets, int k, float peak_threshold,
                    float center_threshold, float aggregation, float center_weight, const Tensor& points,
                    const Tensor& scores, const Tensor& labels);

// points [N,4,2] float32 in pixels; crowd [N] bool or None -> the fields of ExtremeTargets. The heatmaps
// are zero-initialized.
void extreme_targets(const Tensor& points, const Tensor& labels, const Tensor& image_index,
                     const Tensor& crowd, float stride, float min_overlap, int64_t min_radius,
                     bool cornernet_radius, const Tensor& heatmaps, const Tensor& cells,
                     const Tensor& offsets, const Tensor& valid);

// logits and targets [M] of any floating-point types -> loss []; grad [] float32 -> grad_logits, like logits.
void heatmap_focal_loss(const Tensor& logits, const Tensor& targets, const Tensor& loss);
void heatmap_focal_loss_backward(const Tensor& grad, const Tensor& logits, const Tensor& targets,
                                 const Tensor& grad_logits);

// logits [M,C] of any floating-point type, labels [M] -> loss []. A negative alpha disables class weighting.
void focal_loss(const Tensor& logits, const Tensor& labels, float alpha, float gamma, const Tensor& loss);
void focal_loss_backward(const Tensor& grad, const Tensor& logits, const Tensor& labels, float alpha,
                         float gamma, const Tensor& grad_logits);

// polygons in cells; labels and image_index [N]; crowd [N] bool or None -> targets [B,C,h,w] int8, which
// is zero-initialized.
void semantic_targets(const Polygons& polygons, const Tensor& labels, const Tensor& image_index,
                      const Tensor& crowd, const Tensor& targets);

// Copies targets [B,C,h,w] int8 into `cropped` within boxes [M,4] float32, in cells. Both maps have any
// strides.
void crop_targets(const Tensor& targets, const Tensor& boxes, const Tensor& labels, const Tensor& image_index,
                  const Tensor& cropped);

// logits [M] of any floating-point type, targets [M] int8 -> loss [], and cells [], the number of terms in
// it. grad_logits is zero-initialized on this backend, and uninitialized on the others.
void semantic_loss(const Tensor& logits, const Tensor& targets, const Tensor& loss, const Tensor& cells);
void semantic_loss_backward(const Tensor& grad, const Tensor& logits, const Tensor& targets,
                            const Tensor& grad_logits);

// contours [N,K,2], boxes [N,4], masks and grad [N,h,w] are float32, and none is empty. grad_contours
// is zero-initialized.
void soft_rasterize(const Tensor& contours, const Tensor& boxes, float softness, const Tensor& masks);
void soft_rasterize_backward(const Tensor& grad, const Tensor& contours, const Tensor& boxes, float softness,
                             const Tensor& grad_contours);

// contours and boxes as above. targets [N,h,w] are bytes or of any floating-point type, and weight [N] is
// float32 or None; loss, sums and grad are as for dynamic_mask_dice_loss.
void contour_dice_loss(const Tensor& contours, const Tensor& boxes, const Tensor& targets,
                       const Tensor& weight, float softness, const Tensor& loss, const Tensor& gradients);

// labels [B,H,W], integers of `itemsize` bytes -> distances [B,h,w,rays], which is zero-initialized
// on this backend, and uninitialized on the others.
void star_dist(const Tensor& labels, int itemsize, Size grid, const Tensor& distances);

// CPU only. Like mask_nms, for float32 boxes [N,4].
Buffer<int64_t> box_nms(const Tensor& corners, const Tensor& order, const Tensor& labels, double threshold);

// CPU only: the methods of Polygons. The results are [N,4], [N] and [N,2], flattened.
Buffer<double> polygon_boxes(const Polygons& polygons);
Buffer<double> polygon_areas(const Polygons& polygons);
Buffer<double> polygon_centroids(const Polygons& polygons);

// CPU only: the methods of RLE. masks [N,H,W] is zero-initialized; boxes are [N,4], flattened.
void decode_rle(const RLE& rle, const Tensor& masks);
Buffer<int64_t> rle_areas(const RLE& rle);
Buffer<float> rle_boxes(const RLE& rle);

// CPU only, for cpseg_fast.compat's pycocotools API. merge_rle: the union or intersection of one or more
// masks. decode_columns: decodes into zero-initialized column-major masks. box_iou: a [A,4] and b [B,4]
// float64 as (x, y, w, h) -> ious [B,A].
RleBuffers merge_rle(const RLE& rle, bool intersect);
void decode_columns(const RLE& rle, const Tensor& masks);
void box_iou(const Tensor& a, const Tensor& b, const Tensor& crowd, const Tensor& ious);

// The remaining functions are CPU only, for cpseg_fast.compat's StarDist API.
//
// Returns [rays,2] as (dy, dx), flattened.
Buffer<float> ray_directions(int64_t rays);

// labels [H,W] is not empty; read as unsigned, values in [1, max_label] are objects -> prob [H,W].
void edt_prob(const Tensor& labels, int itemsize, uint64_t max_label, double dy, double dx,
              const Tensor& prob);

// distances [h,w,rays] float32; order [N] holds flat cell indices by descending score -> the kept indices.
Buffer<int64_t> star_nms(const Tensor& distances, const Tensor& order, Size grid, float threshold,
                         bool by_radius);

// distances [N,rays] and centers [N,2] float64, drawn in order [N] -> labels [H,W] int32, which is
// zero-initialized.
void polygons_to_label(const Tensor& distances, const Tensor& centers, const Tensor& order, double scale_y,
                       double scale_x, const Tensor& labels);

}  // namespace cpseg::cpu
