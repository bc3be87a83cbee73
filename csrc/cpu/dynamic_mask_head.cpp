#include "cpu/kernels.h"
#include "cpu/mask_head/bands.h"

namespace cpseg::cpu {
namespace {

// Runs `network` over the band. For each strip, calls `on_row(row of maps[n], logits)` for every row, then
// `on_strip(strip, logits)`.
template <class Network, class OnRow, class OnStrip>
void forward_band(Band& band, Network& network, const Tensor& maps, int64_t n, OnRow on_row,
                  OnStrip on_strip) {
  Floats* logits = band.allocate_scratch(band.strip_rows * band.vector_count);
  for (int top = band.first; top < band.last; top += band.strip_rows) {
    const Strip& strip = band.get_strip(top);
    network.forward(strip, logits);
    for (int i = 0; i < strip.rows; ++i)
      on_row(TensorRow(maps, 1, n * maps.stride[0], top + i), logits + i * band.vector_count);
    on_strip(strip, logits);
  }
}

}  // namespace

void dynamic_mask_head(const MaskHeads& heads, const Tensor& logits) {
  BandScheduler(heads, 0).forward([&](Band& band, int64_t n, MaskHeadForward& network) {
    forward_band(
        band, network, logits, n, [](const TensorRow& row, Floats* values) { row.write(values); },
        [](const Strip&, Floats*) {});
  });
}

void dynamic_mask_head_backward(const MaskHeads& heads, const Tensor& grad, const Tensor& grad_features,
                                const Tensor& grad_params) {
  BandScheduler(heads, 0).backward(
      grad_features, grad_params, [&](Band& band, int64_t n, MaskHeadBackward& network) {
        forward_band(
            band, network, grad, n, [](const TensorRow& row, Floats* values) { row.read(values); },
            [&](const Strip& strip, Floats* values) {
              network.backward(strip, values, band.get_gradient(strip));
            });
      });
}

}  // namespace cpseg::cpu
