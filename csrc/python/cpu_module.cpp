#include <pthread.h>
#include <pybind11/stl.h>

#include "cpu/average_precision.h"
#include "cpu/conversions.h"
#include "cpu/inference.h"
#include "cpu/kernels.h"
#include "cpu/overlap_pairs.h"
#include "cpu/prototype_mask_loss.h"
#include "cpu/training/batch.h"
#include "cpu/training/kernels.h"
#include "python/cpu_casters.h"
#include "python/polygon_json.h"
#include "python/training_casters.h"

PYBIND11_MODULE(CPSEG_MODULE, module) {
  using namespace cpseg;
  python::torch.load();
  pthread_atfork(nullptr, nullptr, [] { python::is_forked_child = true; });
  python::bind_coco(module);
  module.def("read_polygon_json", &python::read_polygon_json);

#define KERNEL(name) module.def(#name, &cpu::name, python::KernelCall())
  KERNEL(polar_encode);
  KERNEL(polar_targets);
  KERNEL(polar_iou_loss);
  KERNEL(polar_iou_loss_backward);
  KERNEL(rasterize);
  KERNEL(rasterize_rle);
  KERNEL(fuse_masks);
  KERNEL(fuse_masks_rle);
  KERNEL(encode_rle);
  KERNEL(logits_to_rle);
  KERNEL(logits_to_masks);
  KERNEL(prototypes_to_rle);
  KERNEL(prototypes_to_masks);
  KERNEL(paste_masks);
  KERNEL(paste_masks_rle);
  KERNEL(mask_iou);
  KERNEL(mask_nms);
  KERNEL(dynamic_mask_head);
  KERNEL(dynamic_mask_head_backward);
  KERNEL(dynamic_mask_dice_loss);
  KERNEL(dynamic_mask_dice_loss_backward);
  KERNEL(prototype_mask_loss);
  KERNEL(prototype_mask_loss_backward);
  KERNEL(extreme_decode);
  KERNEL(extreme_targets);
  KERNEL(heatmap_focal_loss);
  KERNEL(heatmap_focal_loss_backward);
  KERNEL(focal_loss);
  KERNEL(focal_loss_backward);
  KERNEL(semantic_targets);
  KERNEL(crop_targets);
  KERNEL(semantic_loss);
  KERNEL(semantic_loss_backward);
  KERNEL(soft_rasterize);
  KERNEL(soft_rasterize_backward);
  KERNEL(contour_dice_loss);
  KERNEL(star_dist);
  KERNEL(box_nms);
  KERNEL(polygon_boxes);
  KERNEL(polygon_areas);
  KERNEL(polygon_centroids);
  KERNEL(decode_rle);
  KERNEL(rle_areas);
  KERNEL(rle_boxes);
  KERNEL(rle_centroids);
  KERNEL(rle_mean_intensities);
  KERNEL(rle_to_polygons);
  KERNEL(encode_label_image);
  KERNEL(decode_label_image);
  KERNEL(transform_polygons);
  KERNEL(merge_rle);
  KERNEL(decode_columns);
  KERNEL(box_iou);
  KERNEL(find_mask_overlaps);
  KERNEL(find_box_overlaps);
  KERNEL(match_detections);
  KERNEL(compute_precision_curves);
  KERNEL(ray_directions);
  KERNEL(edt_prob);
  KERNEL(star_nms);
  KERNEL(polygons_to_label);
  KERNEL(batch_norm_relu);
  KERNEL(batch_norm_relu_backward);
  KERNEL(winograd_weight_backward);
  KERNEL(direct_conv_backward);
  KERNEL(output_layers);
  KERNEL(output_layers_backward);
  KERNEL(contour_row_losses);
  KERNEL(contour_row_losses_backward);
  KERNEL(crop_polygons);
  KERNEL(normalize_samples);
  KERNEL(resize_and_flip);
  KERNEL(set_flush_subnormals);
  KERNEL(compute_total_norm);
  KERNEL(muon_step);
  KERNEL(convolve);
  KERNEL(resize_and_normalize);
}
