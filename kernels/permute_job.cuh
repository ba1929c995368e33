// Copies 16-bit tokens into the order of k in which 4-bit weights are decoded (formats/four_bit.cuh), and pads each row
// with zeros to a whole run. Where it can, it runs in spare blocks of setup.cu or sort.cu, which saves a launch.
#pragma once

#include "formats/four_bit.cuh"
#include "plan_writer.cuh"

namespace moe_gemm {

struct PermuteJob {
  Matrix source, target;
  int rows, cols;  // of the source; `cols` is a multiple of 16
  int blocks;

  // A thread writes one 16-byte vector, which holds one pair from each quarter of its run.
  __device__ void run(int64_t block) const {
    const int64_t thread = block * kPlanThreads + threadIdx.x;
    const int vectors = div_up(cols, kPermutedRun) * (kPermutedRun / 8);
    // Dividing 64-bit numbers takes many times as long.
    const int64_t row = thread >> 32 ? thread / vectors : unsigned(thread) / unsigned(vectors);
    if (row >= rows) return;
    const int vector = thread - row * vectors, first = permuted_source(vector % 8 * 8);
    uint32_t pairs[4];
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int col = vector / 8 * kPermutedRun + 16 * quarter + first / 8 * 8;
      const uint4 items = col < cols ? *reinterpret_cast<const uint4*>(source.at<uint16_t>(row, col)) : uint4{};
      const bool late = first & 2;
      pairs[quarter] = __byte_perm(late ? items.y : items.x, late ? items.w : items.z, first & 1 ? 0x7632 : 0x5410);
    }
    *target.at<uint4>(row, vector) = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
};

}  // namespace moe_gemm
