// Finishes a wgrad whose long groups were cut into segments (segments.cuh): adds each group's sums in order, and writes
// its result. Every segment has some blocks, and those of a group's segments share its elements.
#include "segments.cuh"
#include "vectors.cuh"

namespace moe_gemm {

constexpr int kAddThreads = 256;

struct AddSegmentsParams {
  Plan plan;
  Segments segments;
  Matrix out;
  int64_t out_group_bytes;
  int rows, cols, blocks_per_segment, accumulate;
};

extern "C" __global__ void __launch_bounds__(kAddThreads, 4) add_segments(const __grid_constant__ AddSegmentsParams p) {
  release_next_kernel();
  wait_for_previous_kernel();
  const int number = blockIdx.x / p.blocks_per_segment;
  const Segment own = p.segments.find(p.plan, number);
  if (own.group < 0) return;
  const auto* sums = p.segments.sums_of(number - own.rank, p.rows, p.cols).at<const float4>(0, 0);
  const Matrix out = {p.out.data + own.group * p.out_group_bytes, p.out.row_bytes};
  const unsigned row_vectors = p.cols / 4, vectors = p.rows * row_vectors, threads = p.blocks_per_segment * kAddThreads;
  for (unsigned i = own.rank * threads + blockIdx.x % p.blocks_per_segment * kAddThreads + threadIdx.x; i < vectors;
       i += own.count * threads) {
    OUTPUT* target = out.at<OUTPUT>(i / row_vectors, i % row_vectors * 4);
    Floats<4> total;
    total.clear();
    const auto add = [&](float4 v) { total[0] += v.x, total[1] += v.y, total[2] += v.z, total[3] += v.w; };
#pragma unroll 8
    for (int rank = 0; rank < own.count; ++rank) add(sums[int64_t(rank) * vectors + i]);
    if (sizeof(OUTPUT) == 4 && p.accumulate) add(*reinterpret_cast<const float4*>(target));
    store_row(target, total);
  }
}

}  // namespace moe_gemm
