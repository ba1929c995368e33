// What becomes of a tile's sums. An epilogue is built before the main loop, so that its loads are hidden behind it.
#pragma once

#include "hopper/activations.cuh"
#include "hopper/mma.cuh"
#include "hopper/store.cuh"

namespace moe_gemm {

// The first column of an atom, counted within its part if gate and up are split.
template <class C>
__device__ int atom_column(const Work& work, int consumer, int atom) {
  return work.col + (C::kGate == Gate::Split ? consumer : consumer * C::kAtoms + atom) * kPanelRows;
}

// An optional factor for each row of a tile. Every warp holds them all, spread over its lanes.
template <class C>
class RowFactors {
  const Reals& source;
  uint32_t bits[div_up(C::kWidth, 32)] = {};

 public:
  __device__ RowFactors(const Reals& source, const Work& work) : source(source) {
    if (!source) return;
#pragma unroll
    for (int i = 0; i < div_up(C::kWidth, 32); ++i)
      if (const int row = 32 * i + lane_index(); row < work.rows) bits[i] = source.bits(work.row + row);
  }

  CUTLASS_DEVICE void apply(Accumulators<C>& acc) const {
    if (!source) return;
#pragma unroll
    for (int row = 0; row < C::kWidth; row += 8) {
      const float held = source.value<typename C::Output>(bits[row / 32]);
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const float factor = __shfl_sync(kWholeWarp, held, row % 32 + lane_index() % 4 * 2 + e);
#pragma unroll
        for (int atom = 0; atom < C::kAtoms; ++atom) {
          acc.sums[atom][row / 2 + e] *= factor;
          acc.sums[atom][row / 2 + 2 + e] *= factor;
        }
      }
    }
  }
};

// sums * input_scale[row] + bias[col], each term only if given.
template <class C>
class Affine {
  const GemmParams& p;
  const RowFactors<C> scale;
  uint16_t bias[C::kAtoms][2] = {};

 public:
  __device__ Affine(const GemmParams& p, const Work& work, int consumer) : p(p), scale(p.input_scale, work) {
    if (!p.bias.data) return;
#pragma unroll
    for (int i = 0; i < 2 * C::kAtoms; ++i) {
      const int atom = i / 2, part = C::kGate == Gate::Split ? atom : 0;
      const int col = atom_column<C>(work, consumer, atom) + threadIdx.x % 128 / 32 * 16 + i % 2 * 8 + lane_index() / 4;
      if (col < p.cols)
        bias[atom][i % 2] =
            p.bias.data[work.group * p.bias.group_stride + part * p.bias.part_stride + col * p.bias.stride];
    }
  }

  CUTLASS_DEVICE void apply(Accumulators<C>& acc) const {
    scale.apply(acc);
    if (p.bias.data)
      acc.for_each([&](float& sum, int atom, int i) { sum += float(C::Output::bitcast(bias[atom][i / 2 % 2])); });
  }
};

// Stores the sums as they are, or adds them to the result.
template <class C>
struct PlainEpilogue {
  const GemmParams& p;
  const Work& work;
  const int consumer;

  CUTLASS_DEVICE void finish(Accumulators<C>& acc, TileStore<C>& store) const {
    if (p.accumulate && work.reduced.rows == 0) return;
#pragma unroll
    for (int atom = 0; atom < C::kAtoms; ++atom)
      store.write(p.out, work, atom_column<C>(work, consumer, atom), p.accumulate,
                  [&](int i) { return acc.sums[atom][i]; });
  }
};

// (sums * input_scale + bias) * output_scale.
template <class C>
class LinearEpilogue {
  const PlainEpilogue<C> plain;
  const Affine<C> affine;
  const RowFactors<C> scale;

 public:
  __device__ LinearEpilogue(const GemmParams& p, const Work& work, int consumer)
      : plain{p, work, consumer}, affine(p, work, consumer), scale(p.output_scale, work) {}

  CUTLASS_DEVICE void finish(Accumulators<C>& acc, TileStore<C>& store) const {
    affine.apply(acc);
    scale.apply(acc);
    plain.finish(acc, store);
  }
};

// activation(sums * input_scale + bias). For training it also stores the activation's arguments.
template <class C>
class ActivationEpilogue {
  using Activation = typename C::Activation;
  static_assert(Activation::kGated == (C::kGate != Gate::None));
  static_assert(!Activation::kGated || C::kAtoms == 2, "a gate row and its up row must meet in one thread");
  const GemmParams& p;
  const Work& work;
  const int consumer;
  const Affine<C> affine;

  // Gate and up rows alternate, so they lie four lanes apart. Afterwards atom 0 holds gates and atom 1 ups, and the
  // half h of each holds the warp's eight results from what was atom h.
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
  __device__ ActivationEpilogue(const GemmParams& p, const Work& work, int consumer)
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
