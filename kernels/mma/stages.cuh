// The layout of the mma kernel's shared memory.
#pragma once

#include "mma/params.cuh"
// params.cuh comes first: cutlass.h defines what the other headers need under NVRTC.
#include <cute/util/type_traits.hpp>

namespace moe_gemm {

// A row-major array in which every `KeyRows` rows, pieces of `PieceBytes` change places within each 128 bytes. Rows
// that are read together then lie in different banks.
template <int RowBytes, int KeyRows, int PieceBytes>
struct Swizzled {
  static constexpr int kRowBytes = RowBytes;
  static_assert(KeyRows * RowBytes >= 128, "one key must serve each 128 bytes");

  __device__ static constexpr unsigned offset(unsigned row, unsigned byte) {
    return (row * RowBytes + byte) ^ (row / KeyRows * PieceBytes % 128);
  }

  // Returns the address that lies `rows` and `bytes` after the offset `start`. They must have no bit in common with its
  // own row and byte. For constants, most of the sum then goes into an instruction's immediate field.
  template <class Byte>
  __device__ static Byte* after(Byte* array, unsigned start, unsigned rows, unsigned bytes) {
    return array + (start ^ offset(rows, bytes) % 128) + offset(rows, bytes) / 128 * 128;
  }
};

// One field of 4-bit weights, of `ItemBytes` for each group of k. A step needs only a few bytes of a row, but cp.async
// copies aligned vectors. So each row of A has a ring outside the stages, which holds the vectors that the steps in
// flight need, and a byte's place in it is the low bits of its address in global memory.
template <class C, int ItemBytes>
struct ItemRing {
  static constexpr int kGroup = C::Stored::kGroup, kItemBytes = ItemBytes;
  static constexpr int kStepBytes = (kGroup && kGroup < C::kDepth ? C::kDepth / kGroup : 1) * ItemBytes;
  static constexpr int kBytes = RING_BYTES, kPitch = kBytes + 16;  // The padding avoids bank conflicts.
  static_assert(C::kBits != 4 || (kStepBytes <= 16 && C::kStages * kStepBytes <= kBytes - 16));

  // Returns where the item for k lies within a row.
  __device__ static int byte_of(unsigned k) { return kGroup ? k / (kGroup ? kGroup : 1) * ItemBytes : 0; }
};

template <class C>
struct Stages {
  // A K-major operand has a row here for each of its own, and an MN-major one for each k.
  static constexpr int kDepthBytes = 2 * C::kDepth;
  // Four lanes read a piece of a row of A together, and a warp reads one place of each lane's.
  using A =
      cute::conditional_t<C::kMajorA == Major::MN, Swizzled<2 * C::kRowsOfA, 1, 16>,
                          Swizzled<C::kDepth * C::kBits / 8, C::kPlaces, C::kBits == 16 ? 16 : kRun * C::kBits / 8>>;
  using B = cute::conditional_t<C::kRagged == Ragged::Depth, Swizzled<2 * C::kWidth, 1, 16>,
                                Swizzled<kDepthBytes, div_up(128, kDepthBytes), 16>>;
  using Scales = ItemRing<C, sizeof(typename C::Stored::Scale)>;
  using Zeros = ItemRing<C, 1>;

  // Where a stage's arrays start. A lane's places in one part lie in one block of FP8 scales, so those need only an
  // entry for each part of each lane's places.
  static constexpr int kB = C::kRowsOfA * C::kDepth * C::kBits / 8, kScales = kB + C::kWidth * kDepthBytes;
  static constexpr int kBlockScales = C::kScalesByBlock ? C::kRowsOfA / C::kPlaces * 2 : 0;
  static constexpr int kBytes = kScales + 4 * kBlockScales;
  static constexpr int kZeros = C::kRowsOfA * Scales::kPitch;  // where their rings start

  // A warp's rings go place by place, so that those which it reads together lie side by side.
  __device__ static int row_of_ring(unsigned ring) {
    return ring / C::kWarpRowsOfA * C::kWarpRowsOfA + ring % 8 * C::kPlaces + ring / 8 % C::kPlaces;
  }

  alignas(128) char stages[C::kStages][kBytes];
  alignas(16) char rings[C::kBits == 4 ? (1 + C::Stored::kHasZeros) * kZeros : 16];
  TileQueue queue;
};

}  // namespace moe_gemm
