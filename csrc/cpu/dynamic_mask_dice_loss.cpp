#include "cpu/common/dice.h"
#include "cpu/kernels.h"
#include "cpu/mask_head/upsampler.h"

namespace cpseg::cpu {
namespace {

// sum(pt), and sum(p^2) + sum(t^2).
struct DiceSums {
  double product_sum = 0, square_sum = 0;
};

template <int kUpsample>
__attribute__((flatten)) DiceSums compute_band_sums(Band& band, MaskHeadForward& network, Size size,
                                                    const Tensor& targets, int64_t target) {
  MaskUpsampler<kUpsample> upsampler(band, size, targets, target);
  DiceSums sums;
  upsampler.for_each_gap(network, band.first ? band.first : -(kUpsample > 1), [&](int) {
    Floats product_sum[kUpsample] = {}, squares[kUpsample] = {};
    Ints area{};
    upsampler.for_each([&](int, int, const PixelVector* pixels) {
      CPSEG_UNROLLED_FOR (subrow, kUpsample) {
        const auto [prob, odds, is_set] = pixels[subrow];
        product_sum[subrow] += select_or_zero(is_set, prob);
        area -= is_set;
        squares[subrow] = multiply_add(prob, prob, squares[subrow]);
      }
    });
    for (int subrow = 1; subrow < kUpsample; ++subrow) {
      product_sum[0] += product_sum[subrow];
      squares[0] += squares[subrow];
    }
    sums.product_sum += sum_lanes(product_sum[0]);
    sums.square_sum += sum_lanes(squares[0] + __builtin_convertvector(area, Floats));
  });
  return sums;
}

template <int kUpsample>
__attribute__((flatten)) void backpropagate_band(Band& band, MaskHeadBackward& network, Size size,
                                                 const Tensor& targets, int64_t target,
                                                 DiceGradient gradient) {
  MaskUpsampler<kUpsample> upsampler(band, size, targets, target);
  const auto compute_logit_gradient =
      [pred_coefficient = gradient.pred_coefficient,
       target_coefficient = splat<Floats>(gradient.target_coefficient)](const PixelVector& pixel) {
        return multiply_add(pred_coefficient, pixel.prob, select_or_zero(pixel.is_set, target_coefficient)) *
               (pixel.odds * pixel.prob * pixel.prob);
      };
  // The gap above the band also contributes to the gradient of its first row.
  upsampler.for_each_gap(network, band.first - (kUpsample > 1), [&](int i) {
    upsampler.add_gradient(compute_logit_gradient);
    if (i < band.first) return;
    const Strip& strip = band.get_strip(i);
    const Floats* grad = upsampler.compute_cell_gradient(strip);
    if (i + 1 == strip.end()) network.backward(strip, grad, band.get_gradient(strip));
  });
}

}  // namespace

void dynamic_mask_dice_loss(const MaskHeads& heads, const Tensor& targets, const Tensor& target_index,
                            int upsample, const Tensor& loss, const Tensor& sums) {
  const auto compute_sums = upsample == 1   ? compute_band_sums<1>
                            : upsample == 2 ? compute_band_sums<2>
                                            : compute_band_sums<4>;
  const BandScheduler scheduler(heads, upsample > 1);
  std::vector<DiceSums> partial_sums(heads.count() * scheduler.band_count());
  scheduler.forward([&](Band& band, int64_t n, MaskHeadForward& network) {
    partial_sums[n * scheduler.band_count() + band.index] =
        compute_sums(band, network, heads.size(), targets, target_index.as<int64_t>()[n]);
  });
  for (int64_t n = 0; n < heads.count(); ++n) {
    DiceLoss dice;
    for (int64_t k = n * scheduler.band_count(); k < (n + 1) * scheduler.band_count(); ++k)
      dice.add(partial_sums[k].product_sum, partial_sums[k].square_sum);
    dice.store(n, heads.get_weight(n), loss, sums);
  }
}

void dynamic_mask_dice_loss_backward(const MaskHeads& heads, const Tensor& targets,
                                     const Tensor& target_index, int upsample, const Tensor& sums,
                                     const Tensor& grad, const Tensor& grad_features,
                                     const Tensor& grad_params) {
  const auto backward = upsample == 1   ? backpropagate_band<1>
                        : upsample == 2 ? backpropagate_band<2>
                                        : backpropagate_band<4>;
  BandScheduler(heads, upsample > 1)
      .backward(grad_features, grad_params, [&](Band& band, int64_t n, MaskHeadBackward& network) {
        backward(band, network, heads.size(), targets, target_index.as<int64_t>()[n],
                 {n, heads.get_weight(n), sums, grad});
      });
}

}  // namespace cpseg::cpu
