// The main loop's per-step hook for FP8: adds an atom's products of one step to its FP32 sums.
//
// A Promoter lasts for a tile. In each step, read() runs while the first atom's MMAs do, and add() once an atom's have
// finished.
#pragma once

#include "hopper/pipeline.cuh"

namespace moe_gemm {

// Keeps an index in a register. Unless it has been through a shuffle, ptxas derives it afresh between each step's MMAs.
__device__ inline int held(int index) { return __shfl_sync(kWholeWarp, index, lane_index()); }

template <class C, int Width, bool Scaled = C::kPromotion == Promotion::Scaled, bool BOnM = C::kBOnM>
struct Promoter {
  __device__ Promoter(const Work&, const Share<C>&, int, unsigned) {}
  __device__ void read(const ScaleRing<C>&, int) {}

  CUTLASS_DEVICE void add(int, float* sums, const float* products) const {
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) sums[i] += products[i];
  }
};

// With B on the MMA's N side, a thread needs the scales of a quarter of its rows. Reading them takes shared memory's
// bandwidth from the MMAs, so the atoms share one reading.
template <class C, int Width>
struct Promoter<C, Width, true, false> {
  const int consumer, first;
  unsigned line;
  float4 b[div_up(Width, 16)];
  float a[C::kAtoms];

  __device__ Promoter(const Work&, const Share<C>&, int consumer, unsigned line)
      : consumer(consumer), first(held(lane_index() % 4 * 4)), line(line) {}

  CUTLASS_DEVICE void read(const ScaleRing<C>& scales, int stage) {
#pragma unroll
    for (int atom = 0; atom < C::kAtoms; ++atom)
      a[atom] = scales.a[line][4 * (C::kAtoms * consumer + atom) + threadIdx.x / 32 % 4];
#pragma unroll
    for (int i = 0; i < div_up(Width, 16); ++i) b[i] = reinterpret_cast<const float4*>(scales.b[stage] + first)[4 * i];
    line = scales.after(line, 1);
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
  const int first_panel, first;
  unsigned line;
  float factors[C::kPanels][2];

  __device__ Promoter(const Work& work, const Share<C>& share, int, unsigned line)
      : first_panel(share.first_panel),
        first(held(ScaleRing<C>::position(work, share.first_row + share.thread_row()))),
        line(line) {}

  CUTLASS_DEVICE void read(const ScaleRing<C>& scales, int stage) {
#pragma unroll
    for (int i = 0; i < 2 * C::kPanels; ++i)
      factors[i / 2][i % 2] = scales.a[line][first_panel + i / 2] * scales.b[stage][first + 8 * (i % 2)];
    line = scales.after(line, 1);
  }

  CUTLASS_DEVICE void add(int atom, float* sums, const float* products) const {
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) sums[i] += products[i] * factors[2 * atom + i / 32][i / 2 % 2];
  }
};

}  // namespace moe_gemm
