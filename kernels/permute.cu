// Runs a PermuteJob that has no launch of setup.cu or sort.cu to join.
#include "permute_job.cuh"

namespace moe_gemm {

extern "C" __global__ void __launch_bounds__(kPlanThreads) permute(const __grid_constant__ PermuteJob job) {
  release_next_kernel();
  wait_for_previous_kernel();
  job.run(blockIdx.x);
}

}  // namespace moe_gemm
