// The main loop's per-step hook for FP8: adds an atom's products of one step to its FP32 sums.
#pragma once

#include "hopper/pipeline.cuh"

namespace moe_gemm {

template <class C, bool = C::kPromotion == Promotion::Scaled>
struct Promoter {
  __device__ Promoter(Shared<C>&, int) {}
  __device__ void next_step() {}

  // The products are ready once wait() has returned.
  template <int Width, class Wait>
  CUTLASS_DEVICE void add(int, float* sums, const float* products, Wait wait) const {
    wait();
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) sums[i] += products[i];
  }
};

template <class C>
class Promoter<C, true> {
  const ScaleRing<C>& ring;
  const int first_slice;
  Cursor<C::kStages + kScaleBatch> slot{0};

 public:
  __device__ Promoter(Shared<C>& s, int consumer)
      : ring(s.scales), first_slice(4 * C::kAtoms * consumer + threadIdx.x / 32 % 4) {}
  __device__ void next_step() { ++slot; }

  template <int Width, class Wait>
  CUTLASS_DEVICE void add(int atom, float* sums, const float* products, Wait wait) const {
    // A quad is a thread's four factors in 16 rows. Those for which there are registers are made while the MMAs run.
    constexpr int kQuads = div_up(Width, 16), kSpare = C::kConsumerRegisters - (C::kAtoms + 1) * Width / 2 - 28;
    constexpr int kEarly = kSpare < 4 ? 0 : kSpare / 4 < kQuads ? kSpare / 4 : kQuads;
    compiler_fence();
    const auto& scales = ring.slots[slot.index];
    const float weight = scales.a[first_slice + 4 * atom];
    float factors[kQuads][4];
    const auto make = [&](int quad) {
      const float4 b = reinterpret_cast<const float4*>(scales.b)[4 * quad + lane_index() % 4];
      factors[quad][0] = b.x * weight, factors[quad][1] = b.y * weight;
      factors[quad][2] = b.z * weight, factors[quad][3] = b.w * weight;
    };
#pragma unroll
    for (int quad = 0; quad < kEarly; ++quad) {
      make(quad);
#pragma unroll
      for (float& factor : factors[quad]) asm volatile("" : "+f"(factor));
    }
    wait();
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) {
      if (i % 8 == 0 && i / 8 >= kEarly) make(i / 8);
      sums[i] += products[i] * factors[i / 8][i / 4 % 2 * 2 + i % 2];
    }
  }
};

}  // namespace moe_gemm
