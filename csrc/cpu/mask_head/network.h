// Forward and backward pass of one instance's three layers over a strip of rows.
#pragma once

#include <vector>

#include "core/mask_heads.h"
#include "cpu/mask_head/small_matrix.h"

namespace cpseg::cpu {

// With T = float, the parameters, with matrices as [in,out]. With T = Floats, their per-lane gradient sums.
template <class T>
struct MaskParams {
  T wx[kHiddenChannels], wy[kHiddenChannels], w1[kMaxChannels][kHiddenChannels],
      w2[kHiddenChannels][kHiddenChannels], w3[kHiddenChannels];
  T b1[kHiddenChannels], b2[kHiddenChannels], b3;

  // Calls `body(member, offset in a row of params)` for each parameter.
  template <class Body>
  CPSEG_INLINE void for_each(int channels, Body body) {
    const ParamLayout layout(channels);
    for (int o = 0; o < kHiddenChannels; ++o) {
      body(wx[o], o * layout.inputs);
      body(wy[o], o * layout.inputs + 1);
      for (int i = 0; i < channels; ++i) body(w1[i][o], o * layout.inputs + 2 + i);
      for (int i = 0; i < kHiddenChannels; ++i) body(w2[i][o], layout.w2 + o * kHiddenChannels + i);
      body(w3[o], layout.w3 + o);
      body(b1[o], layout.b1 + o);
      body(b2[o], layout.b2 + o);
    }
    body(b3, layout.b3);
  }
};

// Consecutive rows that are processed together. Each row is zero-padded to a multiple of kLanes cells.
struct Strip {
  int first, rows;
  int slot;  // index of the double buffer; alternates between strips
  Channels features;

  int end() const { return first + rows; }
};

class MaskHeadForward {
 public:
  // Allocates `layer_count` hidden layers for strips of up to `rows` rows.
  MaskHeadForward(const MaskHeads& heads, int rows, int layer_count = 1)
      : heads_(heads),
        max_rows_(rows),
        vector_count_(ceil_div(heads.size().width, kLanes)),
        dx_(vector_count_),
        layers_((1 + layer_count) * kHiddenChannels * rows * vector_count_) {}

  // Loads the parameters and location of instance n.
  void load_instance(int64_t n) {
    const float* params = heads_.params.as<float>() + n * heads_.params.size[1];
    const float* location = heads_.locations.as<float>() + 2 * n;
    params_.for_each(heads_.channels(), [=](float& value, int offset) { value = params[offset]; });
    y_ = location[1];
    inverse_scale_ = 1 / heads_.scales.as<float>()[n];
    const Channels cell_terms = get_cell_terms();
    for (int v = 0; v < vector_count_; ++v) {
      const Floats dx =
          (location[0] - get_cell_center(__builtin_convertvector(v * kLanes + get_lane_indices(), Floats))) *
          inverse_scale_;
      dx_[v] = dx;
      CPSEG_UNROLLED_FOR (o, kHiddenChannels)
        cell_terms[v][o] = multiply_add(params_.wx[o], dx, splat<Floats>(params_.b1[o]));
    }
    for (int row = 1; row < max_rows_; ++row) {
      Floats row_terms[kHiddenChannels];
      CPSEG_UNROLLED_FOR (o, kHiddenChannels)
        row_terms[o] = splat<Floats>(params_.wy[o] * (-row * get_row_step()));
      for (int v = 0, vectors = vector_count_; v < vectors; ++v)
        CPSEG_UNROLLED_FOR (o, kHiddenChannels)
          cell_terms[row * vectors + v][o] = cell_terms[v][o] + row_terms[o];
    }
  }

  __attribute__((noinline, flatten)) void forward(const Strip& strip, Floats* logits) {
    run_layers(strip, get_layer(1, strip), logits, [](int, int, Floats) {});
  }

 protected:
  // Calls `save_hidden(v, o, h2)` for each output of the second layer.
  template <class SaveHidden>
  CPSEG_INLINE void run_layers(const Strip& strip, const Channels h1, Floats* logits,
                               SaveHidden save_hidden) {
    const Channels cell_terms = get_cell_terms();
    Floats strip_terms[kHiddenChannels];
    CPSEG_UNROLLED_FOR (o, kHiddenChannels)
      strip_terms[o] = splat<Floats>(params_.wy[o] * get_dy(strip.first));
    multiply_matrix(
        strip.features, params_.w1, kHiddenChannels,
        [&](int v, int o) { return cell_terms[v][o] + strip_terms[o]; },
        [&](int v, int first, const Floats* z) {
          CPSEG_UNROLLED_FOR (o, kTileChannels) h1[v][first + o] = relu(z[o]);
        });
    multiply_matrix(
        h1, params_.w2, kHiddenChannels, [&](int, int o) { return splat<Floats>(params_.b2[o]); },
        [&](int v, int first, const Floats* z) {
          Floats sums[2] = {first ? logits[v]
                                  : splat<Floats>(params_.b3)};  // two accumulators halve the latency
          CPSEG_UNROLLED_FOR (o, kTileChannels)
            sums[o % 2] = multiply_add(params_.w3[first + o], relu(z[o]), sums[o % 2]);
          CPSEG_UNROLLED_FOR (o, kTileChannels) save_hidden(v, first + o, relu(z[o]));
          logits[v] = sums[0] + sums[1];
        });
  }

  static CPSEG_INLINE Floats relu(Floats z) { return maximum(Floats{}, z); }
  template <class Real>
  CPSEG_INLINE Real get_cell_center(Real cell) const {
    return cell * float(heads_.stride) + float(heads_.stride / 2);
  }
  CPSEG_INLINE float get_dy(int row) const { return (y_ - get_cell_center(float(row))) * inverse_scale_; }
  // The decrease of dy from one row to the next.
  CPSEG_INLINE float get_row_step() const { return float(heads_.stride) * inverse_scale_; }
  CPSEG_INLINE Channels get_layer(int k, const Strip& strip) {
    return {&layers_[k * kHiddenChannels * max_rows_ * vector_count_], kHiddenChannels,
            strip.features.vectors};
  }
  // The first layer's terms for the bias and for each cell's position within a strip.
  CPSEG_INLINE Channels get_cell_terms() {
    return {layers_.data(), kHiddenChannels, max_rows_ * vector_count_};
  }

  const MaskHeads& heads_;
  const int max_rows_, vector_count_;
  std::vector<Floats> dx_, layers_;
  float y_, inverse_scale_;
  MaskParams<float> params_;
};

// Saves the hidden layers of two adjacent strips, and accumulates the gradient of the parameters.
class MaskHeadBackward : MaskHeadForward {
 public:
  MaskHeadBackward(const MaskHeads& heads, int rows) : MaskHeadForward(heads, rows, 4) {}

  void load_instance(int64_t n) {
    MaskHeadForward::load_instance(n);
    for (int o = 0; o < kHiddenChannels; ++o) {
      for (int i = 0; i < heads_.channels(); ++i) w1_backward_[o][i] = params_.w1[i][o];
      for (int i = 0; i < kHiddenChannels; ++i) w2_backward_[o][i] = params_.w3[o] * params_.w2[i][o];
    }
    grad_sums_ = MaskParams<Floats>();
  }

  __attribute__((noinline, flatten)) void forward(const Strip& strip, Floats* logits) {
    const Channels h2 = get_hidden(strip, 2);
    run_layers(strip, get_hidden(strip, 1), logits, [=](int v, int o, Floats h) { h2[v][o] = h; });
  }

  // Requires a preceding forward() on the same strip. Overwrites each layer's outputs with their gradients.
  __attribute__((noinline, flatten)) void backward(const Strip& strip, const Floats* grad,
                                                   const Channels grad_features) {
    const Channels h1 = get_hidden(strip, 1), h2 = get_hidden(strip, 2);
    backpropagate_last_layer(h2, grad);
    accumulate_outer_products(h1, h2, grad_sums_.w2);
    multiply_matrix(
        h2, w2_backward_, kHiddenChannels, [](int, int) { return Floats{}; },
        [&](int v, int first, const Floats* z) {
          CPSEG_UNROLLED_FOR (i, kTileChannels) h1[v][first + i] = relu_backward(h1[v][first + i], z[i]);
        });
    accumulate_outer_products(strip.features, h1, grad_sums_.w1);
    accumulate_position_gradient(strip, h1);
    multiply_matrix(
        h1, w1_backward_, grad_features.count, [&](int v, int i) { return grad_features[v][i]; },
        [&](int v, int first, const Floats* z) {
          CPSEG_UNROLLED_FOR (i, kTileChannels) grad_features[v][first + i] = z[i];
        });
  }

  // Applies the deferred factor w3 to the second layer's sums. That layer's nonzero outputs are linear in its
  // parameters, so the gradient of w3 follows from the same sums.
  void store_gradient(float* grad_params) {
    for (int o = 0; o < kHiddenChannels; ++o) {
      Floats w3 = params_.b2[o] * grad_sums_.b2[o];
      for (int i = 0; i < kHiddenChannels; ++i) {
        w3 += params_.w2[i][o] * grad_sums_.w2[i][o];
        grad_sums_.w2[i][o] *= params_.w3[o];
      }
      grad_sums_.w3[o] = w3;
      grad_sums_.b2[o] *= params_.w3[o];
    }
    grad_sums_.for_each(heads_.channels(),
                        [=](Floats sum, int offset) { grad_params[offset] = sum_lanes(sum); });
  }

 private:
  CPSEG_INLINE Channels get_hidden(const Strip& strip, int k) { return get_layer(2 * strip.slot + k, strip); }

  // The gradient with respect to the input of a ReLU whose output is `h`.
  static CPSEG_INLINE Floats relu_backward(Floats h, Floats grad) {
    return select_or_zero(Ints(h) > 0, grad);
  }

  // Omits the factor w3, which is folded into `w2_backward_`.
  CPSEG_INLINE void backpropagate_last_layer(const Channels h2, const Floats* grad) {
    Floats b2[kHiddenChannels] = {}, b3{};
    for (int v = 0; v < h2.vectors; ++v) {
      const Floats g = grad[v];
      b3 += g;
      CPSEG_UNROLLED_FOR (o, kHiddenChannels) b2[o] += h2[v][o] = relu_backward(h2[v][o], g);
    }
    CPSEG_UNROLLED_FOR (o, kHiddenChannels) grad_sums_.b2[o] += b2[o];
    grad_sums_.b3 += b3;
  }

  // Accumulates the gradients of b1, wx and wy. `weighted_b1` sums the running totals of `b1`, which weights
  // each row by its distance from the strip's end.
  CPSEG_INLINE void accumulate_position_gradient(const Strip& strip, const Channels grad) {
    const Floats* dx = dx_.data();
    CPSEG_NO_UNROLL for (int first = 0; first < kHiddenChannels; first += kTileChannels) {
      Floats wx[kTileChannels] = {}, b1[kTileChannels] = {}, weighted_b1[kTileChannels] = {};
      for (int row = 0, vectors = vector_count_; row < strip.rows; ++row) {
        for (int v = 0; v < vectors; ++v) {
          CPSEG_UNROLLED_FOR (o, kTileChannels) {
            const Floats g = keep_in_register(grad[row * vectors + v][first + o]);
            wx[o] = multiply_add(dx[v], g, wx[o]);
            b1[o] += g;
          }
        }
        CPSEG_UNROLLED_FOR (o, kTileChannels) weighted_b1[o] += b1[o];
      }
      CPSEG_UNROLLED_FOR (o, kTileChannels) {
        grad_sums_.wx[first + o] += wx[o];
        grad_sums_.b1[first + o] += b1[o];
        grad_sums_.wy[first + o] += get_dy(strip.end()) * b1[o] + get_row_step() * weighted_b1[o];
      }
    }
  }

  // The matrices as [out,in].
  float w1_backward_[kHiddenChannels][kMaxChannels] = {};
  float w2_backward_[kHiddenChannels][kHiddenChannels];
  MaskParams<Floats> grad_sums_;
};

}  // namespace cpseg::cpu
