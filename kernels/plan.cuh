// The arrays that tell a grouped kernel where each group's rows lie. Nothing in them depends on N or K, so every GEMM
// of a layer shares them.
#pragma once

#include "common.cuh"

namespace moe_gemm {

struct alignas(8) Span {
  int start, rows;
};

// A group that has rows. Its token tiles have the indices just below tile_end.
struct alignas(16) Problem {
  int group, start, rows, tile_end;
};

struct alignas(16) PlanHeader {
  int token_tiles;
  int problem_count;
  int covered_rows;
  unsigned claimed_tiles;  // the tile scheduler's counter, which every GEMM leaves at zero
};

// One allocation: a Span per group, padding to 16 bytes, the header, then room for a Problem per group.
struct Plan {
  Span* spans;
  int groups;
  int tile_rows;  // the most rows in a token tile

  __device__ PlanHeader* header() const { return reinterpret_cast<PlanHeader*>(spans + groups + groups % 2); }
  __device__ Problem* problems() const { return reinterpret_cast<Problem*>(header() + 1); }
};

}  // namespace moe_gemm
