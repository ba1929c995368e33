// Cuts wgrad's long groups into segments. A tile sums over all of its group's rows, so if a group's result is only a
// few tiles, one long group would keep a few SMs busy while the rest idle.
//
// Each segment has tiles of its own, which write FP32 sums to scratch memory. add_segments.cu then adds those up in the
// order of their rows. The cuts follow from the plan alone, so the same groups always give the same bits.
#pragma once

#include "plan.cuh"

namespace moe_gemm {

// `count` is the number of segments in the group, and `rank` says which one this is. A negative group means none.
struct Segment {
  int group, rank, count;
  Span span;
};

// What a wgrad tile sums. A `matrix` from the number of groups on is a segment's, and a negative one has no work.
struct Summed {
  int matrix;
  Span span;
};

struct Segments {
  float* sums;    // [count, the result's rows, its columns]
  int count;      // how many there is room for; with 0, no group is cut
  int rows;       // a segment has at least this many, and fewer than twice as many
  int long_rows;  // shorter groups stay whole

  __device__ int count_in(Span group) const {
    return count && group.rows >= long_rows ? unsigned(group.rows) / rows : 0;
  }

  // A group's segments are numbered from start / rows on. No two groups then share a number, and none needs a scan.
  // The whole warp must call it.
  __device__ Segment find(const Plan& plan, int number) const {
    int found = -1;
#pragma unroll 8
    for (int group = lane_index(); group < plan.groups; group += 32) {
      const Span span = plan.spans[group];
      if (span.rows >= long_rows && number - unsigned(span.start) / rows < count_in(span)) found = group;
    }
    if ((found = __reduce_max_sync(kWholeWarp, found)) < 0) return {-1};
    const Span whole = plan.spans[found];
    const unsigned rank = number - unsigned(whole.start) / rows, parts = count_in(whole);
    const unsigned base = whole.rows / parts, longer = whole.rows % parts;
    return {found,
            int(rank),
            int(parts),
            {int(whole.start + rank * base + min(rank, longer)), int(base + (rank < longer))}};
  }

  // Tiles take the segments first, since they are long, and then the groups. The whole warp must call it.
  __device__ Summed summed_by(const Plan& plan, int turn) const {
    if (turn < count) {
      const Segment segment = find(plan, turn);
      return {segment.group < 0 ? -1 : plan.groups + turn, segment.span};
    }
    const Span span = plan.spans[turn - count];
    return count_in(span) ? Summed{-1} : Summed{turn - count, span};
  }

  __device__ Matrix sums_of(int number, int result_rows, int cols) const {
    return {reinterpret_cast<char*>(sums + int64_t(number) * result_rows * cols), int64_t(sizeof(float)) * cols};
  }
};

}  // namespace moe_gemm
