#include "cpu/common/plane_groups.h"
#include "cpu/common/sigmoid_loss.h"
#include "cpu/kernels.h"

namespace cpseg::cpu {
namespace {

// Returns the first cell whose center is >= `edge`, clamped to [0, extent].
int64_t find_first_cell(float edge, int64_t extent) {
  return int64_t(clamp(std::ceil(edge - 0.5f), 0.0f, float(extent)));
}

// The loader skips blocks whose targets are all negative, as they are outside every box.
auto make_target_loader(const Tensor& targets) {
  return [targets = targets.as<const int8_t>()](int64_t first, int count, float*) {
    int8_t signs = -1;
    for (int i = 0; i < count; ++i) signs &= targets[first + i];
    return signs < 0 ? nullptr : targets + first;
  };
}

constexpr auto compute_loss = [](Floats logit, Floats target) {
  const SigmoidTerms terms(logit, target);
  return LossAndGradient(terms, splat<Floats>(1.0f), 0);
};

}  // namespace

void crop_targets(const Tensor& targets, const Tensor& boxes, const Tensor& labels, const Tensor& image_index,
                  const Tensor& cropped) {
  const int64_t class_count = targets.size[1], height = targets.size[2], width = targets.size[3];
  const PlaneGroups planes(labels, image_index, class_count);
  parallel_for(planes.group_count(), 2, [&](int64_t group) {
    const int64_t image = planes.get_plane_index(group) / class_count,
                  label = planes.get_plane_index(group) % class_count;
    const auto get_row = [&](const Tensor& map, int64_t row) {
      return map.as<int8_t>() + image * map.stride[0] + label * map.stride[1] + row * map.stride[2];
    };
    const int64_t source_stride = targets.stride[3], output_stride = cropped.stride[3];
    planes.for_each_row(group, [&](int64_t n) {
      const float* box = boxes.as<float>() + 4 * n;
      if (!(box[0] < box[2] && box[1] < box[3])) return;
      const int64_t left = find_first_cell(box[0], width), right = find_first_cell(box[2], width);
      for (int64_t row = find_first_cell(box[1], height), end = find_first_cell(box[3], height); row < end;
           ++row) {
        int8_t *source = get_row(targets, row), *output = get_row(cropped, row);
        if (source_stride == 1 && output_stride == 1) {
          memcpy(output + left, source + left, right - left);
        } else {
          for (int64_t column = left; column < right; ++column)
            output[column * output_stride] = source[column * source_stride];
        }
      }
    });
  });
}

void semantic_loss(const Tensor& logits, const Tensor& targets, const Tensor& loss, const Tensor& cells) {
  const LossSum sum = compute_sigmoid_loss(logits, logits.size[0], make_target_loader(targets), compute_loss);
  *loss.as<float>() = float(sum.loss);
  *cells.as<float>() = float(sum.element_count);
}

void semantic_loss_backward(const Tensor& grad, const Tensor& logits, const Tensor& targets,
                            const Tensor& grad_logits) {
  compute_sigmoid_loss_gradient(grad, logits, logits.size[0], make_target_loader(targets), compute_loss,
                                grad_logits);
}

}  // namespace cpseg::cpu
