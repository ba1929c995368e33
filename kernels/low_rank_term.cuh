// A LoRA's term, which a tiled GEMM adds as a few more k. Its operands are 16-bit and contiguous along k, whatever the
// weights are, and its rows are never gathered. They are too short to be worth a stage, so each lane reads the
// fragments of an mma.sync from global memory. A dot product takes its terms in any order, so those are four
// consecutive k.
#pragma once

#include "mma_sync.cuh"

namespace moe_gemm {

struct LowRankTerm {
  const char* a;
  int64_t group_bytes, row_bytes, part_bytes;  // of `a`; the last is from a gate row to its up row
  Matrix b;
  int rank;  // a multiple of 8, or 0 if there is no term

  __device__ static int lane_k() { return lane_index() % 4 * 4; }

  // The lane's first k in a row of each operand.
  __device__ const char* in_a(int group, int row) const {
    return a + group * group_bytes + row * row_bytes + 2 * lane_k();
  }
  __device__ char* in_b(int row) const { return b.at<char>(row, 2 * lane_k()); }

  // Reads a fragment for the 16 k from `k` on, to which `source` must already point.
  __device__ void read(const char* source, int k, uint32_t (&pairs)[2], bool exists = true) const {
    const uint2 v = exists && k + lane_k() < rank ? *reinterpret_cast<const uint2*>(source) : uint2{};
    pairs[0] = v.x, pairs[1] = v.y;
  }
};

}  // namespace moe_gemm
