// Copies between a LoRA's factor, or its gradient, and a packed form that the GEMMs can use. The former has any
// strides: in PEFT's B, the expert is the contiguous axis. The latter is contiguous, and padded with zeros.
//
// A thread moves eight consecutive elements of the packed tensor. The host orders the three axes so that a warp's
// threads are neighbours in the other tensor, and both sides then move whole sectors.
#include "vectors.cuh"

namespace moe_gemm {

using Strided = STRIDED;
using Packed = PACKED;
constexpr int kCopyThreads = 256, kItems = 8;

// The strides are in elements, from one thread to the next.
struct CopyAxis {
  int64_t stride, packed_stride;
  int threads;
  int length;  // of the strided tensor, in elements
};

struct CopyFactorParams {
  Strided* strided;
  Packed* packed;
  CopyAxis axes[3];     // the fastest first
  int64_t item_stride;  // between a thread's elements in the strided tensor
  int item_axis;        // the axis along which they lie
  int is_aligned;       // whether they make whole, aligned vectors there too
  float scale;
};

template <class T>
__device__ Floats<kItems> load_items(const T* source) {
  constexpr int kCount = 16 / sizeof(T);
  Floats<kItems> values;
#pragma unroll
  for (int first = 0; first < kItems; first += kCount) {
    const auto part = unpack<T>(*reinterpret_cast<const uint4*>(source + first));
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[first + i] = part[i];
  }
  return values;
}

extern "C" __global__ void __launch_bounds__(kCopyThreads) copy_factor(const __grid_constant__ CopyFactorParams p) {
  release_next_kernel();
  Strided* strided = p.strided;
  Packed* packed = p.packed;
  unsigned rest = blockIdx.x * kCopyThreads + threadIdx.x;
  int count = kItems;  // of the elements that the strided tensor has
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const CopyAxis& axis = p.axes[i];
    const int index = rest % axis.threads;
    rest /= axis.threads;
    strided += index * axis.stride, packed += index * axis.packed_stride;
    count = min(count, i == p.item_axis ? axis.length - kItems * index : index < axis.length ? kItems : 0);
  }
  wait_for_previous_kernel();
  if (rest) return;
  Floats<kItems> values;
  if constexpr (PACKS) {
    if (p.is_aligned && count == kItems) {
      values = load_items(strided);
    } else {
#pragma unroll
      for (int i = 0; i < kItems; ++i) values[i] = float(i < count ? strided[i * p.item_stride] : Strided(0.f));
    }
#pragma unroll
    for (int i = 0; i < kItems; ++i) values[i] *= p.scale;
    store_row(packed, values);
  } else {
    values = load_items(packed);
#pragma unroll
    for (int i = 0; i < kItems; ++i)
      if (i < count) strided[i * p.item_stride] = Strided(values[i]);
  }
}

}  // namespace moe_gemm
