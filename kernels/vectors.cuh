// Converts between FP32 values and 16-byte vectors of a narrower type, the unit of a thread's widest load or store.
#pragma once

#include "common.cuh"
// common.cuh comes first: cutlass.h defines what the other headers need under NVRTC.
#include <cutlass/numeric_conversion.h>

namespace moe_gemm {

template <int N>
using Floats = cutlass::Array<float, N>;

template <class T>
__device__ uint4 pack(const Floats<16 / sizeof(T)>& values) {
  const auto packed = cutlass::NumericArrayConverter<T, float, 16 / sizeof(T)>()(values);
  return reinterpret_cast<const uint4&>(packed);
}

template <class T>
__device__ Floats<16 / sizeof(T)> unpack(uint4 bits) {
  constexpr int kCount = 16 / sizeof(T);
  return cutlass::NumericArrayConverter<float, T, kCount>()(reinterpret_cast<const cutlass::Array<T, kCount>&>(bits));
}

// Writes adjacent values that make 4, 8 or 16 bytes.
template <class T, int N>
__device__ void store_row(T* target, const Floats<N>& values) {
  using cutlass::platform::conditional;
  using Short = typename conditional<N * sizeof(T) == 8, uint2, uint32_t>::type;
  using Vector = typename conditional<N * sizeof(T) == 16, uint4, Short>::type;
  const auto packed = cutlass::NumericArrayConverter<T, float, N>()(values);
  *reinterpret_cast<Vector*>(target) = reinterpret_cast<const Vector&>(packed);
}

}  // namespace moe_gemm
