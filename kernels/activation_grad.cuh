// Goes back through the activation H, given its saved arguments and its gradient G, for the backward epilogues.
//
// With t a row's topk_weight, there are three results. `preactivation_grad` is t * G times the activation's derivative.
// `weighted_activation` is t * H, an operand of w_out's wgrad. `topk_weight_grads` gets the sum of G * H over each run
// of 64 columns, and the caller adds those partial sums up to get t's gradient.
#pragma once

#include "activations.cuh"
#include "vectors.cuh"

namespace moe_gemm {

// The results for eight columns of one row. With a gate, `preactivation_grad` is two vectors in the weights' order.
struct ActivationGrads {
  uint4 weighted_activation, preactivation_grad[2];
  float topk_weight_grad;
};

// `saved` holds the gate values and then any up values.
template <class C, int Parts>
__device__ ActivationGrads differentiate(const ActivationParams& p, const Floats<8>& g, const uint4 (&saved)[Parts],
                                         float topk_weight) {
  using Output = typename C::Output;
  using Activation = typename C::Activation;
  const Floats<8> gate = unpack<Output>(saved[0]), up = unpack<Output>(saved[Parts - 1]);
  Floats<8> activation, gate_grad, up_grad;
  float topk_weight_grad = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const ActivationResult a = Activation::evaluate(p, gate[i], up[i]);
    topk_weight_grad += g[i] * a.value;
    activation[i] = topk_weight * a.value;
    gate_grad[i] = topk_weight * g[i] * a.by_gate;
    up_grad[i] = topk_weight * g[i] * a.by_up;
  }
  const uint4 x = pack<Output>(gate_grad), y = pack<Output>(up_grad);
  ActivationGrads grads = {pack<Output>(activation), {x, y}, topk_weight_grad};
  if (Activation::kGated && p.interleaved) {
    const auto zip = [](uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
      return make_uint4(__byte_perm(a, b, 0x5410), __byte_perm(a, b, 0x7632), __byte_perm(c, d, 0x5410),
                        __byte_perm(c, d, 0x7632));
    };
    grads.preactivation_grad[0] = zip(x.x, y.x, x.y, y.y), grads.preactivation_grad[1] = zip(x.z, y.z, x.w, y.w);
  }
  return grads;
}

// Where those results' vectors go.
template <class C>
struct GradTargets {
  uint4 *weighted_activation, *preactivation_grad[2];

  template <class Params>
  __device__ GradTargets(const Params& p, int row, int col) {
    const bool alternates = C::Activation::kGated && p.activation.interleaved;
    const int vector = unsigned(col) / 8, first = alternates ? 2 * vector : vector;
    weighted_activation = p.weighted_activation.template at<uint4>(row, vector);
    preactivation_grad[0] = p.preactivation_grad.template at<uint4>(row, first);
    preactivation_grad[1] = preactivation_grad[0] + (alternates ? 1 : unsigned(p.cols) / 8);
  }

  template <class Params>
  __device__ void store_if(bool is_live, const Params& p, const ActivationGrads& grads) const {
    if (is_live && p.weighted_activation.data) __stwb(weighted_activation, grads.weighted_activation);
#pragma unroll
    for (int i = 0; i <= C::Activation::kGated; ++i)
      if (is_live && p.preactivation_grad.data) __stwb(preactivation_grad[i], grads.preactivation_grad[i]);
  }
};

}  // namespace moe_gemm
