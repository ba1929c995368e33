// Adds a LoRA's term (low_rank_term.cuh) to a tile's sums.
#pragma once

#include "mma/params.cuh"

namespace moe_gemm {

// Rows and columns past the end repeat the last ones, and no epilogue stores them.
template <class C>
CUTLASS_DEVICE void add_low_rank(const MmaParams& p, const MmaTile& tile, TileSums<C>& sums) {
  using At = Position<C>;
  const LowRankTerm& term = p.low_rank;
  if (term.rank == 0) return;
  // Each operand gets one moving address, so that few registers are held.
  const char* factor = term.in_a(tile.group, min(tile.col + At::column(0), p.cols - C::kPlaces / At::kParts));
  Matrix rows = {term.in_b(tile.row), term.b.row_bytes};
#pragma unroll 1
  for (int k = 0; k < term.rank; k += 16, factor += 32, rows.data += 32) {
    uint32_t a[C::kPlaces][2], b[C::kOctets][2];
#pragma unroll
    for (int place = 0; place < C::kPlaces; ++place)
      term.read(factor + place / At::kParts * term.row_bytes + At::part(place) * term.part_bytes, k, a[place]);
#pragma unroll
    for (int octet = 0; octet < C::kOctets; ++octet)
      term.read(rows.at<char>(min(At::first_row() + At::octet_offset(octet) + lane_index() / 4, tile.rows - 1), 0), k,
                b[octet]);
#pragma unroll
    for (int octet = 0; octet < C::kOctets; ++octet) {
#pragma unroll
      for (int place = 0; place < C::kPlaces; place += 2)
        mma<typename C::Element>(a[place], a[place + 1], b[octet], sums.values[place / 2][octet]);
    }
  }
}

}  // namespace moe_gemm
