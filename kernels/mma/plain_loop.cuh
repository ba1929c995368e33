// The main loop for 16-bit operands. A slice is the 16 k of one MMA. Each slice's fragments are read while the one
// before it is multiplied, from one step to the next as well.
#pragma once

#include "mma/loads.cuh"
#include "mma_sync.cuh"
// The headers above come first: cutlass.h defines what this one needs under NVRTC.
#include <cute/arch/copy_sm75.hpp>

namespace moe_gemm {

template <class C, int Octets>
class Slice {
  using S = Stages<C>;
  using A = typename S::A;
  using B = typename S::B;
  using At = Position<C>;
  uint32_t a[C::kPlaces][2], b[Octets][2];

  __device__ static const cute::uint128_t& row_at(const char* address) {
    return *reinterpret_cast<const cute::uint128_t*>(address);
  }

  __device__ void read_a(const char* array, int k) {
    const int lane = lane_index(), first = At::first_row_of_a() / C::kWarpRowsOfA * C::kWarpRowsOfA;
    const unsigned start = A::offset(first + lane % 8 * 8 + lane / 8 % 2, lane / 16 * 16);
#pragma unroll
    for (int place = 0; place < C::kPlaces; place += 2)
      cute::SM75_U32x4_LDSM_N::copy(row_at(A::after(array, start, place, 2 * k)), a[place][0], a[place + 1][0],
                                    a[place][1], a[place + 1][1]);
  }

  // A transposing ldmatrix would give a lane every eighth row. So each lane reads its own places, for one k at a time.
  __device__ void read_transposed_a(const char* array, int k) {
    constexpr bool kSplit = C::kGate == Gate::Split;
    const int row = At::first_row_of_a();
    const unsigned start = A::offset(lane_index() % 4 * 2, kSplit ? row / 64 * 128 + row % 64 : 2 * row);
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      uint32_t words[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto address = [&](int byte) { return A::after(array, start, k + 8 * pair + i, byte); };
        if constexpr (kSplit) {
          const uint2 gate = *reinterpret_cast<const uint2*>(address(0));
          const uint2 up = *reinterpret_cast<const uint2*>(address(64));
          words[i][0] = gate.x, words[i][1] = gate.y, words[i][2] = up.x, words[i][3] = up.y;
        } else {
          const uint4 v = *reinterpret_cast<const uint4*>(address(0));
          words[i][0] = v.x, words[i][1] = v.y, words[i][2] = v.z, words[i][3] = v.w;
        }
      }
#pragma unroll
      for (int place = 0; place < C::kPlaces; ++place) {
        const int item = kSplit ? place % 2 * 4 + place / 2 : place;
        a[place][pair] = __byte_perm(words[0][item / 2], words[1][item / 2], item % 2 ? 0x7632 : 0x5410);
      }
    }
  }

  __device__ void read_b(const char* array, int k) {
    const int lane = lane_index(), row = At::first_row() + lane / 16 * 8;
#pragma unroll
    for (int octet = 0; octet < Octets; octet += 2) {
      auto &low = b[octet], &high = b[octet + 1];
      if constexpr (C::kRagged == Ragged::Rows) {
        const char* at = B::after(array, B::offset(row + lane % 8, lane / 8 % 2 * 16), At::octet_offset(octet), 2 * k);
        cute::SM75_U32x4_LDSM_N::copy(row_at(at), low[0], low[1], high[0], high[1]);
      } else {
        const char* at = B::after(array, B::offset(lane % 16, 2 * row), k, 2 * At::octet_offset(octet));
        cute::SM75_U16x8_LDSM_T::copy(row_at(at), low[0], low[1], high[0], high[1]);
      }
    }
  }

 public:
  // `k` counts from the start of the step.
  __device__ void read(const char* stage, int k) {
    C::kMajorA == Major::K ? read_a(stage, k) : read_transposed_a(stage, k);
    read_b(stage + S::kB, k);
  }

  __device__ void multiply(TileSums<C>& sums) const {
#pragma unroll
    for (int octet = 0; octet < Octets; ++octet) {
#pragma unroll
      for (int place = 0; place < C::kPlaces; place += 2)
        mma<typename C::Element>(a[place], a[place + 1], b[octet], sums.values[place / 2][octet]);
    }
  }
};

template <class C, int Octets>
CUTLASS_DEVICE void plain_loop(const Stages<C>& shared, Loader<C>& loader, const MmaTile& tile, TileSums<C>& sums) {
  constexpr int kSlices = C::kDepth / 16;
  static_assert(kSlices % 2 == 0 && Octets % 2 == 0);
  Slice<C, Octets> slices[2];
  int stage = 0;
  loader.wait(stage);
  slices[0].read(shared.stages[stage], 0);
#pragma unroll 1
  for (int steps = loader.steps(tile); steps > 0; --steps) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      // After the last step this reads a stage that holds nothing, and the result is not used.
      if (slice == kSlices - 1) loader.wait(stage = loader.next(stage));
      slices[(slice + 1) % 2].read(shared.stages[stage], (slice + 1) % kSlices * 16);
      slices[slice % 2].multiply(sums);
      if (slice == 0) loader.issue(tile);
    }
  }
}

}  // namespace moe_gemm
