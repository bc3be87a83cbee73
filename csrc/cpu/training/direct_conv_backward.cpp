// The gradients of a convolution of any size and stride, as matrix products with blocks of input windows.
#include <algorithm>

#include "cpu/common/parallel.h"
#include "cpu/training/kernels.h"
#include "cpu/training/matmul.h"

namespace cpseg::cpu {
namespace {

constexpr int kBlockPixels = 8 * kTileRows;

CPSEG_INLINE void add_values(const float* source, int count, float* destination) {
  for_each_vector(count, [&](int i, auto lanes) {
    store_floats(destination + i, load_floats(destination + i, lanes) + load_floats(source + i, lanes),
                 lanes);
  });
}

// The input windows of one image. A window is `side` rows of `side * channel_count` contiguous values.
struct Windows {
  int channel_count, height, width, output_width, side, stride, padding, window_stride;

  // Calls `body(offset in the image, offset in the block, length)` for the part of each window row that lies
  // inside the image.
  template <class Body>
  CPSEG_INLINE void for_each_row(int64_t first_pixel, int pixel_count, Body body) const {
    int output_y = first_pixel / output_width, output_x = first_pixel % output_width;
    for (int pixel = 0; pixel < pixel_count; ++pixel) {
      const int top = output_y * stride - padding, left = output_x * stride - padding;
      const int begin = maximum(0, -left), length = (minimum(side, width - left) - begin) * channel_count;
      for (int y = maximum(0, -top); y < minimum(side, height - top); ++y) {
        body((int64_t{top + y} * width + left + begin) * channel_count,
             pixel * window_stride + (y * side + begin) * channel_count, length);
      }
      if (++output_x == output_width) output_x = 0, ++output_y;
    }
  }

  void gather(const float* image, int64_t first_pixel, int pixel_count, float* block) const {
    std::fill_n(block, pixel_count * window_stride, 0.f);
    for_each_row(first_pixel, pixel_count, [=](int64_t source, int destination, int length) {
      for_each_vector(length, [&](int i, auto lanes) {
        store_floats(block + destination + i, load_floats(image + source + i, lanes), lanes);
      });
    });
  }

  void scatter_add(const float* block, int64_t first_pixel, int pixel_count, float* image) const {
    for_each_row(first_pixel, pixel_count, [=](int64_t destination, int source, int length) {
      add_values(block + source, length, image + destination);
    });
  }
};

}  // namespace

void direct_conv_backward(const Tensor& grad, const Tensor& x, const Tensor& weight, int stride, int padding,
                          const Tensor& grad_x, const Tensor& grad_weight, const Tensor& grad_bias) {
  const int output_count = weight.size[0], side = weight.size[2], depth = side * side * x.size[1];
  const int columns = round_up_to_lanes(depth);
  const Windows windows{int(x.size[1]), int(x.size[2]), int(x.size[3]), int(grad.size[3]),
                        side,           stride,         padding,        columns};
  const int64_t image_size = x.size[1] * x.size[2] * x.size[3], pixel_count = grad.size[2] * grad.size[3];
  const int64_t matrix_size = int64_t{output_count} * columns;
  const int64_t part_size = matrix_size + round_up_to_lanes(output_count);

  // The windows of a 1x1 convolution are the pixels themselves.
  const bool is_pointwise = side == 1 && stride == 1 && depth == columns;

  // Each part has whole images, so no other writes to their gradient, and sums in a fixed order.
  const int64_t part_count = minimum<int64_t>(thread_count, x.size[0]);
  Buffer<float> memory;
  float* const part_sums = resize_aligned(memory, part_count * part_size + matrix_size);
  float* const weights = part_sums + part_count * part_size;
  for (int64_t output = 0; output < output_count && grad_x; ++output) {
    float* row = weights + output * columns;
    std::fill(std::copy_n(weight.as<float>() + output * depth, depth, row), row + columns, 0.f);
  }
  parallel_for<Buffer<float>>(part_count, 1, [&](int64_t part, Buffer<float>& buffer) {
    float *const block = resize_aligned(buffer, kBlockPixels * columns), *const sums =
                                                                             part_sums + part * part_size;
    std::fill_n(sums, part_size, 0.f);
    for (int64_t image = x.size[0] * part / part_count; image < x.size[0] * (part + 1) / part_count;
         ++image) {
      const float* input = x.as<float>() + image * image_size;
      float* input_gradient = grad_x ? grad_x.as<float>() + image * image_size : nullptr;
      if (grad_x && !is_pointwise) std::fill_n(input_gradient, image_size, 0.f);
      for (int64_t first = 0; first < pixel_count; first += kBlockPixels) {
        const int count = minimum<int64_t>(kBlockPixels, pixel_count - first);
        const float* gradient = grad.as<float>() + (image * pixel_count + first) * output_count;
        if (!is_pointwise) windows.gather(input, first, count, block);
        const float* inputs = is_pointwise ? input + first * depth : block;
        Matmul{gradient, 1, output_count, inputs, columns, sums, columns, output_count, count, columns, true}
            .run();
        for (int pixel = 0; pixel < count && grad_bias; ++pixel)
          add_values(gradient + pixel * output_count, output_count, sums + matrix_size);
        if (!grad_x) continue;
        float* outputs = is_pointwise ? input_gradient + first * depth : block;
        Matmul{gradient, output_count, 1, weights, columns, outputs, columns, count, output_count, columns}
            .run();
        if (!is_pointwise) windows.scatter_add(block, first, count, input_gradient);
      }
    }
  });
  for (int64_t part = 1; part < part_count; ++part)
    add_values(part_sums + part * part_size, part_size, part_sums);
  for (int64_t output = 0; output < output_count; ++output)
    std::copy_n(part_sums + output * columns, depth, grad_weight.as<float>() + output * depth);
  if (grad_bias) std::copy_n(part_sums + matrix_size, output_count, grad_bias.as<float>());
}

}  // namespace cpseg::cpu
