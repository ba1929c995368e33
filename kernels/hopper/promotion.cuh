// The main loop's per-step hook for FP8: adds an atom's products of one step to its FP32 sums.
//
// A Promoter lasts for one step. read() runs while the first atom's MMAs do, and add() once an atom's have finished.
#pragma once

#include "hopper/pipeline.cuh"

namespace moe_gemm {

template <class C, int Width, bool Scaled = C::kPromotion == Promotion::Scaled, bool BOnM = C::kBOnM>
struct Promoter {
  __device__ static int first_scale(int) { return 0; }
  __device__ void read(const Shared<C>&, int, int, int) {}

  CUTLASS_DEVICE void add(int, float* sums, const float* products) const {
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) sums[i] += products[i];
  }
};

// With B on the MMA's N side, a thread needs the scales of a quarter of its rows. Reading them takes shared memory's
// bandwidth from the MMAs, so the atoms share one reading.
template <class C, int Width>
struct Promoter<C, Width, true, false> {
  float4 b[div_up(Width, 16)];
  float a[C::kAtoms];

  __device__ static int first_scale(int) { return lane_index() % 4 * 4; }

  CUTLASS_DEVICE void read(const Shared<C>& s, int slot, int consumer, int first) {
    const ScaleSlot<C>& scales = s.scales.slots[slot];
#pragma unroll
    for (int atom = 0; atom < C::kAtoms; ++atom)
      a[atom] = scales.a[4 * (C::kAtoms * consumer + atom) + threadIdx.x / 32 % 4];
#pragma unroll
    for (int i = 0; i < div_up(Width, 16); ++i) b[i] = reinterpret_cast<const float4*>(scales.b + first)[4 * i];
  }

  CUTLASS_DEVICE void add(int atom, float* sums, const float* products) const {
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) {
      const float4 four = b[i / 8];
      sums[i] += products[i] * (a[atom] * (i / 4 % 2 ? (i % 2 ? four.w : four.z) : (i % 2 ? four.y : four.x)));
    }
  }
};

// With B on the M side, it needs those of two rows and four panels.
template <class C, int Width>
struct Promoter<C, Width, true, true> {
  float factors[C::kPanels][2];

  __device__ static int first_scale(int consumer) { return ScaleSlot<C>::position(row_on_m(consumer)); }

  CUTLASS_DEVICE void read(const Shared<C>& s, int slot, int, int first) {
    const ScaleSlot<C>& scales = s.scales.slots[slot];
#pragma unroll
    for (int i = 0; i < 2 * C::kPanels; ++i) factors[i / 2][i % 2] = scales.a[i / 2] * scales.b[first + 2 * (i % 2)];
  }

  CUTLASS_DEVICE void add(int atom, float* sums, const float* products) const {
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) sums[i] += products[i] * factors[2 * atom + i / 32][i / 2 % 2];
  }
};

}  // namespace moe_gemm
