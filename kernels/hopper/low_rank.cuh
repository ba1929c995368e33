// Adds a LoRA's term (low_rank_term.cuh) to a swap-AB tile, between its main loop and its epilogue. A warp's share of a
// WGMMA's accumulators is laid out as those of a row of mma.sync, so one form serves after every main loop.
#pragma once

#include "hopper/epilogues.cuh"

namespace moe_gemm {

template <class C>
class LowRankStep {
  static constexpr int kOctets = C::kWidth / 8;
  const GemmParams& p;
  const WorkTile& work;
  const int consumer;

  // Returns null past the end of A.
  __device__ const char* row_of_a(int atom, int h) const {
    const int col = thread_column<C>(work, consumer, atom, h);
    return col < p.cols ? p.low_rank.in_a(work.group, col) + panel_part<C>(atom) * p.low_rank.part_bytes : nullptr;
  }

 public:
  // Prefetches the first k of both operands, so that they arrive while the main loop runs.
  __device__ LowRankStep(const GemmParams& p, const WorkTile& work, int consumer)
      : p(p), work(work), consumer(consumer) {
    if constexpr (C::kAddsLowRank) {
      const auto prefetch = [](const char* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); };
#pragma unroll
      for (int i = 0; i < 2 * C::kAtoms; ++i)
        if (const char* row = row_of_a(i / 2, i % 2)) prefetch(row);
      for (int row = threadIdx.x % 128; row < work.rows; row += 128) prefetch(p.low_rank.in_b(work.row + row));
    }
  }

  CUTLASS_DEVICE void add(Accumulators<C>& acc) const {
    if constexpr (C::kAddsLowRank) {
      const LowRankTerm& term = p.low_rank;
      const int row = lane_index() / 4;
#pragma unroll 1
      for (int k = 0; k < term.rank; k += 16) {
        uint32_t a[C::kAtoms][2][2], b[kOctets][2];
#pragma unroll
        for (int i = 0; i < 2 * C::kAtoms; ++i) {
          const char* source = row_of_a(i / 2, i % 2);
          term.read(source + 2 * k, k, a[i / 2][i % 2], source != nullptr);
        }
        const char* source = term.in_b(work.row + row) + 2 * k;
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet, source += 8 * term.b.row_bytes)
          term.read(source, k, b[octet], 8 * octet + row < work.rows);
#pragma unroll
        for (int i = 0; i < kOctets * C::kAtoms; ++i) {
          const int octet = i / C::kAtoms, atom = i % C::kAtoms;
          mma<typename C::Element>(a[atom][0], a[atom][1], b[octet],
                                   reinterpret_cast<float (&)[4]>(acc.sums[atom][4 * octet]));
        }
      }
    }
  }
};

}  // namespace moe_gemm
