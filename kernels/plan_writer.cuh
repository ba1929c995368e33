// Writes a Plan with one block, by parallel scans. The setup and routing kernels share it.
#pragma once

#include "plan.cuh"

namespace moe_gemm {

constexpr int kPlanThreads = 512;

struct Sum {
  __device__ int64_t operator()(int64_t a, int64_t b) const { return a + b; }
};

struct Max {
  __device__ int64_t operator()(int64_t a, int64_t b) const { return a > b ? a : b; }
};

// An exclusive scan of non-negative values that carries its total from one call to the next. The whole block calls it.
// cub::BlockScan would do, but its headers alone double the compile time.
template <class Op>
struct RunningScan {
  int64_t total = 0;

  __device__ int64_t next(int64_t value) {
    constexpr int kWarps = kPlanThreads / 32;
    __shared__ int64_t warp_totals[kWarps];
    const int lane = lane_index(), warp = threadIdx.x / 32;
    const int64_t in_warp = inclusive<32>(value);
    __syncthreads();
    if (lane == 31) warp_totals[warp] = in_warp;
    __syncthreads();
    const int64_t in_block = inclusive<kWarps>(warp_totals[lane % kWarps]);
    const int64_t earlier_lanes = __shfl_up_sync(kWholeWarp, in_warp, 1);
    const int64_t earlier_warps = __shfl_sync(kWholeWarp, in_block, max(warp - 1, 0));
    const int64_t result = Op()(total, Op()(lane ? earlier_lanes : 0, warp ? earlier_warps : 0));
    total = Op()(total, __shfl_sync(kWholeWarp, in_block, kWarps - 1));
    return result;
  }

 private:
  template <int Lanes>
  __device__ static int64_t inclusive(int64_t value) {
#pragma unroll
    for (int step = 1; step < Lanes; step *= 2) {
      const int64_t below = __shfl_up_sync(kWholeWarp, value, step);
      if (lane_index() >= step) value = Op()(value, below);
    }
    return value;
  }
};

// The whole block calls add() for kPlanThreads groups at a time, in order, and then finish().
class PlanWriter {
  Plan plan;
  RunningScan<Sum> tiles_and_problems;  // in the high and the low word

 public:
  __device__ explicit PlanWriter(Plan plan) : plan(plan) {}

  __device__ void add(int group, Span span) {
    if (group >= plan.groups) span.rows = 0;
    const int tiles = div_up(span.rows, plan.tile_rows);
    const int64_t before = tiles_and_problems.next(int64_t(tiles) << 32 | (tiles > 0));
    if (group < plan.groups) plan.spans[group] = span;
    if (tiles) plan.problems()[int(before)] = {group, span.start, span.rows, int(before >> 32) + tiles};
  }

  __device__ void finish(int covered_rows) {
    const int64_t total = tiles_and_problems.total;
    if (threadIdx.x == 0) *plan.header() = {int(total >> 32), int(total), covered_rows, 0};
  }
};

}  // namespace moe_gemm
