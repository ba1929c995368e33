// At a few tokens, memory would sit idle for microseconds between the moment the routing is known and the GEMM's first
// load. Spare blocks of the kernel that writes the plan fill that time by pulling the first weights into L2.
#pragma once

#include "common.cuh"

namespace moe_gemm {

struct WeightPrefetch {
  const char* weights;
  int64_t group_bytes;
  int blocks;       // the last blocks of the grid, which do nothing else
  int chunk_bytes;  // of each group, for each block

  __device__ bool is_my_job() const { return blockIdx.x >= gridDim.x - blocks; }

  __device__ void fetch(int group) const {
#if __CUDA_ARCH__ >= 900
    const char* chunk = weights + group * group_bytes + int64_t(gridDim.x - 1 - blockIdx.x) * chunk_bytes;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(chunk), "r"(chunk_bytes));
#endif
  }
};

}  // namespace moe_gemm
