// The FP8 quantiser as a launch of its own.
#include "quantize_job.cuh"

namespace moe_gemm {

extern "C" __global__ void __launch_bounds__(kQuantizeThreads) quantize(const __grid_constant__ QuantizeJob job) {
  // In this order: a layer's second GEMM reads the plan before it waits for this kernel.
  wait_for_previous_kernel();
  release_next_kernel();
  job.run<ELEMENT>(blockIdx.x);
}

}  // namespace moe_gemm
