// Conversion of the named tuples of cpseg_fast/structures/model_losses.py.
#pragma once

#include "cpu/training/model_losses.h"
#include "python/casters.h"

namespace cpseg::python {

#define FIELD(name) CPSEG_FIELD(source, name)

inline void read(py::handle source, cpu::OutputLayers& layers) {
  layers = {FIELD(features),    FIELD(length_weight), FIELD(length_bias),   FIELD(linear_weight),
            FIELD(linear_bias), FIELD(level_scales),  FIELD(level_strides), FIELD(location_levels),
            FIELD(valid),       FIELD(location_index)};
}

inline void read(py::handle source, cpu::OutputLayerGradients& gradients) {
  gradients = {FIELD(features),      FIELD(length_weight), FIELD(length_bias),
               FIELD(linear_weight), FIELD(linear_bias),   FIELD(level_scales)};
}

inline void read(py::handle source, cpu::ContourRows& rows) {
  rows = {FIELD(quality_logits),
          FIELD(predictions),
          FIELD(valid),
          FIELD(location_index),
          FIELD(origins),
          FIELD(target_distances),
          FIELD(target_offsets),
          source.attr("iou_quality").cast<bool>(),
          source.attr("offset_weight").cast<float>(),
          source.attr("semantic_margin").cast<float>(),
          source.attr("map_stride").cast<float>()};
}

#undef FIELD

}  // namespace cpseg::python

CPSEG_ARGUMENT(cpseg::cpu::OutputLayers);
CPSEG_ARGUMENT(cpseg::cpu::OutputLayerGradients);
CPSEG_ARGUMENT(cpseg::cpu::ContourRows);
