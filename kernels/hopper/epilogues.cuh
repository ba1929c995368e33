// The epilogues of swap-AB tiles, which turn a tile's accumulators into output: plain, linear (with a bias) and
// activation. The other *_epilogue*.cuh files build on them, and store.cuh does the writing.
//
// A consumer constructs its epilogue before the main loop and calls finish() after it, so the main loop hides the
// latency of the constructor's loads.
#pragma once

#include "activations.cuh"
#include "hopper/mma.cuh"
#include "hopper/store.cuh"

namespace moe_gemm {

// A thread's accumulators of one atom cover two output columns, eight apart. This returns the first (h = 0) or the
// second (h = 1).
template <class C>
__device__ int thread_column(const WorkTile& work, int consumer, int atom, int h) {
  return atom_column<C>(work, consumer, atom) + row_of_panel<C>(threadIdx.x % 128 / 32 * 16 + h * 8 + lane_index() / 4);
}

// A factor for each row of a tile. Every warp holds all of them, spread over its lanes, and a thread fetches those that
// it needs by shuffle.
template <class C>
class RowFactors {
  uint32_t bits[div_up(C::kWidth, 32)] = {};

 public:
  template <class Load>
  __device__ void load(const WorkTile& work, Load load_row) {
#pragma unroll
    for (int i = 0; i < div_up(C::kWidth, 32); ++i)
      if (const int row = 32 * i + lane_index(); row < work.rows) bits[i] = load_row(work.row + row);
  }

  template <class Convert>
  CUTLASS_DEVICE void apply(Accumulators<C>& acc, Convert to_float) const {
#pragma unroll
    for (int row = 0; row < C::kWidth; row += 8) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const float factor = __shfl_sync(kWholeWarp, to_float(bits[row / 32]), row % 32 + lane_index() % 4 * 2 + e);
#pragma unroll
        for (int atom = 0; atom < C::kAtoms; ++atom) {
          acc.sums[atom][row / 2 + e] *= factor;
          acc.sums[atom][row / 2 + 2 + e] *= factor;
        }
      }
    }
  }
};

// Multiplies each row by its topk_weight, if any are given. That is rare, so they are loaded only here, and occupy no
// registers during the main loop.
template <class C>
CUTLASS_DEVICE void apply_topk_weights(const TopkWeights& topk_weights, const WorkTile& work, Accumulators<C>& acc) {
  if (!topk_weights) return;
  RowFactors<C> factors;
  factors.load(work, [&](int row) { return topk_weights.bits(row); });
  factors.apply(acc, [&](uint32_t bits) { return topk_weights.value<typename C::Output>(bits); });
}

// Applies per-tensor and row-wise FP8 scales. It does nothing for 16-bit operands, or for block scales, which the main
// loop applies (promotion.cuh).
template <class C, bool = sizeof(typename C::Element) == 1 && C::kPromotion != Promotion::Scaled>
struct Dequantizer {
  __device__ Dequantizer(const GemmParams&, const WorkTile&, int) {}
  __device__ void apply(Accumulators<C>&) const {}
};

template <class C>
class Dequantizer<C, true> {
  RowFactors<C> rows;
  float cols[C::kAtoms][2] = {};

 public:
  __device__ Dequantizer(const GemmParams& p, const WorkTile& work, int consumer) {
    rows.load(work, [&](int row) {
      return __float_as_uint(
          p.x_scale.data[(C::kGathered == Operand::B ? p.gather_index[row] : row) * p.x_scale.row_stride]);
    });
#pragma unroll
    for (int i = 0; i < 2 * C::kAtoms; ++i)
      if (const int col = thread_column<C>(work, consumer, i / 2, i % 2); col < p.cols)
        cols[i / 2][i % 2] = *p.w_scale[C::kGate == Gate::Split ? i / 2 : 0].template of_row<1>(work.group, col);
  }

  CUTLASS_DEVICE void apply(Accumulators<C>& acc) const {
    acc.for_each([&](float& sum, int atom, int i) { sum *= cols[atom][i / 2 % 2]; });
    rows.apply(acc, [](uint32_t bits) { return __uint_as_float(bits); });
  }
};

// The first part of every forward epilogue: dequantises the sums, multiplies them by input_topk_weights[row], and adds
// bias[col]. Each of these happens only if its tensor is given.
template <class C>
class Affine {
  const GemmParams& p;
  const WorkTile& work;
  const Dequantizer<C> dequantizer;
  uint16_t bias[C::kAtoms][2] = {};

 public:
  __device__ Affine(const GemmParams& p, const WorkTile& work, int consumer)
      : p(p), work(work), dequantizer(p, work, consumer) {
    if (!p.bias.data) return;
#pragma unroll
    for (int i = 0; i < 2 * C::kAtoms; ++i) {
      const int part = C::kGate == Gate::Split ? i / 2 : 0;
      if (const int col = thread_column<C>(work, consumer, i / 2, i % 2); col < p.cols)
        bias[i / 2][i % 2] = p.bias.at(work.group, part, col);
    }
  }

  CUTLASS_DEVICE void apply(Accumulators<C>& acc) const {
    dequantizer.apply(acc);
    if constexpr (C::kActivates) apply_topk_weights(p.input_topk_weights, work, acc);
    if (p.bias.data)
      acc.for_each([&](float& sum, int atom, int i) { sum += float(C::Output::bitcast(bias[atom][i / 2 % 2])); });
  }
};

// Stores the sums as they are, or adds them to the result. Those of a wgrad's segment go to its scratch memory.
template <class C>
struct PlainEpilogue {
  const GemmParams& p;
  const WorkTile& work;
  const int consumer;

  CUTLASS_DEVICE void finish(Accumulators<C>& acc, TileStore<C>& store) const {
    if (p.accumulate && work.reduced.rows == 0) return;
    if constexpr (C::kRagged == Ragged::Depth) {
      if (work.group >= p.plan.groups) return store_segment(acc);
    }
#pragma unroll
    for (int atom = 0; atom < C::kAtoms; ++atom)
      store.write(p.out, work, atom_column<C>(work, consumer, atom), p.accumulate,
                  [&](int i) { return acc.sums[atom][i]; });
  }

  // Eight lanes hold adjacent columns, which fill a sector in FP32, so this needs no staging.
  CUTLASS_DEVICE void store_segment(Accumulators<C>& acc) const {
    const Matrix sums = p.segments.sums_of(work.group - p.plan.groups, p.rows, p.cols);
    const int first_row = lane_index() % 4 * 2;
#pragma unroll
    for (int atom = 0; atom < C::kAtoms; ++atom) {
      const int col = thread_column<C>(work, consumer, atom, 0);
      float* target = sums.at<float>(work.row + first_row, col);
#pragma unroll
      for (int n = 0; n < C::kWidth / 4; target += (n++ % 2 ? 7 : 1) * int64_t(p.cols)) {
        const int row = first_row + n / 2 * 8 + n % 2;
#pragma unroll
        for (int h = 0; h < 2; ++h)
          if (row < work.rows && col + 8 * h < p.cols) target[8 * h] = acc.sums[atom][n / 2 * 4 + 2 * h + n % 2];
      }
    }
  }
};

// Stores (sums + bias) * output_topk_weights.
template <class C, bool BOnM = C::kBOnM>
class LinearEpilogue {
  const PlainEpilogue<C> plain;
  const Affine<C> affine;

 public:
  __device__ LinearEpilogue(const GemmParams& p, const WorkTile& work, int consumer)
      : plain{p, work, consumer}, affine(p, work, consumer) {}

  CUTLASS_DEVICE void finish(Accumulators<C>& acc, TileStore<C>& store) const {
    affine.apply(acc);
    apply_topk_weights(plain.p.output_topk_weights, plain.work, acc);
    plain.finish(acc, store);
  }
};

// Stores activation(sums * input_topk_weights + bias). For training it also stores the pre-activations.
template <class C>
class ActivationEpilogue {
  using Activation = typename C::Activation;
  static_assert(Activation::kGated == (C::kGate != Gate::None));
  static_assert(!Activation::kGated || C::kAtoms == 2, "a gate row and its up row must meet in one thread");
  const GemmParams& p;
  const WorkTile& work;
  const int consumer;
  const Affine<C> affine;

  // With interleaved weights, a gate value and its up value start in threads four lanes apart. These shuffles bring
  // them into one thread, with gates in atom 0 and ups in atom 1. Half h of each atom then holds the warp's eight
  // columns that came from atom h, an order that TileStore::stage undoes.
  CUTLASS_DEVICE static void separate_gate_and_up(Accumulators<C>& acc) {
    const int quad = lane_index() / 4, even_lane = quad % 4 * 8 + lane_index() % 4;
    const bool odd = quad % 2, late = quad >= 4;
#pragma unroll
    for (int pair = 0; pair < C::kWidth / 4; ++pair) {
      const int i = pair / 2 * 4 + pair % 2;
      float gate[2], up[2];
#pragma unroll
      for (int atom = 0; atom < 2; ++atom) {
        const float low = acc.sums[atom][i], high = acc.sums[atom][i + 2];
        const float first = __shfl_sync(kWholeWarp, odd ? high : low, even_lane + 4 * late);
        const float second = __shfl_sync(kWholeWarp, odd ? low : high, even_lane + 4 * !late);
        gate[atom] = late ? second : first;
        up[atom] = late ? first : second;
      }
#pragma unroll
      for (int h = 0; h < 2; ++h) acc.sums[0][i + 2 * h] = gate[h], acc.sums[1][i + 2 * h] = up[h];
    }
  }

 public:
  __device__ ActivationEpilogue(const GemmParams& p, const WorkTile& work, int consumer)
      : p(p), work(work), consumer(consumer), affine(p, work, consumer) {}

  CUTLASS_DEVICE void finish(Accumulators<C>& acc, TileStore<C>& store) const {
    affine.apply(acc);
    if constexpr (C::kGate == Gate::Interleaved) separate_gate_and_up(acc);
    const auto column = [&](int atom) {
      return atom_column<C>(work, consumer, Activation::kGated ? 0 : atom) / (C::kGate == Gate::Interleaved ? 2 : 1);
    };
    if (p.saves_preactivation) {
#pragma unroll
      for (int atom = 0; atom < C::kAtoms; ++atom)
        store.write(p.saved[Activation::kGated ? atom : 0], work, column(atom), false,
                    [&](int i) { return acc.sums[atom][i]; });
    }
#pragma unroll
    for (int atom = 0; atom < (Activation::kGated ? 1 : C::kAtoms); ++atom)
      store.write(p.out, work, column(atom), false, [&](int i) {
        return Activation::evaluate(p.activation, acc.sums[atom][i], acc.sums[C::kAtoms - 1][i]).value;
      });
  }
};

}  // namespace moe_gemm
