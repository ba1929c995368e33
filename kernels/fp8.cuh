// Quantises to e4m3, sixteen values at a time: real = value * scale. moe_gemm/backends/fp8.py gives the same bits.
#pragma once

#include "vectors.cuh"

namespace moe_gemm {

constexpr int kScaleBlock = 128;

struct Sixteen {
  Floats<16> values;

  __device__ Sixteen() { values.clear(); }

  // e4m3 has no infinity. It becomes NaN, which no scale takes into account.
  __device__ void set(int i, float value) { values[i] = fmaf(value, 0, value); }

  // Sets the values of the given 16 bytes.
  template <class T>
  __device__ void set_vector(int vector, uint4 bits) {
    constexpr int kCount = 16 / sizeof(T);
    const Floats<kCount> part = unpack<T>(bits);
#pragma unroll
    for (int i = 0; i < kCount; ++i) set(vector * kCount + i, part[i]);
  }

  __device__ float largest() const {
    float result = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) result = fmaxf(result, fabsf(values[i]));
    return result;
  }

  __device__ uint4 encode(float scale) const {
    // One Newton step rounds as __frcp_rn does for a normal scale, without its call for the other cases.
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(scale));
    inverse = fmaf(inverse, fmaf(-scale, inverse, 1), inverse);
    Floats<16> scaled;
#pragma unroll
    for (int i = 0; i < 16; ++i) scaled[i] = values[i] * inverse;
    return pack<e4m3>(scaled);
  }
};

// The scale for the values of `Lanes` neighbouring lanes, given each one's largest. The floor keeps it normal.
template <int Lanes>
__device__ float shared_scale(float largest) {
#pragma unroll
  for (int step = 1; step < Lanes; step *= 2) largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, step));
  return fmaxf(largest, 0x1p-100f) * float(1.0 / 448);
}

}  // namespace moe_gemm
