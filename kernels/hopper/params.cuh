// The Hopper kernel's run-time parameters, the enums from which its Config chooses, and the terms that its files use.
//
// tiling.cuh defines the operands, A and B.
//
// The default layout is swap-AB: A takes the WGMMA's M side, which is fixed at 64 rows, and B takes its N side, whose
// width each tile picks at run time. A small group then wastes little arithmetic. With FP8 block scales, B can take the
// M side instead (Config::kBOnM). Each thread then needs fewer scales, but rows are multiplied 64 at a time.
//
// A tile is the part of the output that one block computes at a time. Its main loop walks along k in steps of 128
// bytes, and a stage is the shared memory that holds one step's operands. A line is 128 bytes of a stage, a panel is 64
// rows of A, and an atom is one WGMMA shape with its accumulators, of which a consumer has one or two.
//
// With 4-bit weights, a step is 128 or 256 k. B then has several lines for each row, each of which is one run of 64 k,
// and the consumers decode A into registers (packed_weights.cuh).
#pragma once

#include "activations.cuh"
#include "low_rank_term.cuh"
#include "segments.cuh"
#include "tiling.cuh"
#include "weight_fields.cuh"

namespace moe_gemm {

// Names the operand that is gathered, or the one that is multicast across a cluster.
enum class Operand { None, A, B };
// FP8 tensor cores keep only about 14 bits of a sum. Promotion adds each step's products to separate FP32 accumulators,
// either as they are (Plain) or multiplied by their block scales (Scaled).
enum class Promotion { None, Plain, Scaled };

constexpr int kPanelRows = 64;   // the M extent of a WGMMA
constexpr int kLineBytes = 128;  // the span of the shared-memory swizzle
constexpr int kPanelBytes = kPanelRows * kLineBytes;

// A TMA descriptor (CUtensorMap), which the host encodes.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// The FP8 scales of B's rows. A stride is zero along an axis that shares one scale.
struct RowScales {
  const float* data;
  int64_t row_stride, step_stride;
  int in_bulk;  // whether each step's scales are contiguous and 16-byte aligned, as a bulk copy needs
};

struct GemmParams {
  // a[1] holds the up rows of a split gate. If k is the concatenation of two parts, a[1] and b[1] hold the second.
  TensorMap a[2], b[2];
  TensorMap out, saved[2];  // `saved` receives the gate and up pre-activations, for backward
  Plan plan;
  Matrix gathered;          // the source of the gathered operand
  const int* gather_index;  // for each row of the plan, its row in `gathered`
  Matrix zeroed;            // the output again, if its rows in no group are to be zeroed
  Bias bias;
  TopkWeights input_topk_weights, output_topk_weights;  // per row; applied before and after the bias
  ActivationParams activation;
  RowScales x_scale;
  WeightScales w_scale[2];
  // The quantising epilogue's outputs. Its scales are laid out as [the next GEMM's step, row].
  Matrix quantized, quantized_scales;
  // The backward epilogue's input and outputs; see backward_epilogue.cuh.
  Matrix preactivation, preactivation_grad, weighted_activation;
  float* topk_weight_grads;
  int rows, cols, depth;  // the number of B's rows, the number of A's rows, and the length of k
  int col_tiles;          // a cluster's tiles across `cols`
  int steps, part_steps;  // the steps in all of k, and in one part of it
  int accumulate, saves_preactivation;
  // Whether the plan and A were complete before this kernel could launch, so that it may read them before its PDL wait.
  int plan_is_old;
  int evicts_a;            // whether A is read only once, and so should be evicted from L2 first
  PackedScales packed[2];  // for a[0] and a[1]
  LowRankTerm low_rank;
  Segments segments;
};

// One block's tile, as the scheduler hands it to the other warps. It covers `rows` output rows from `row` on, and
// Config::kTileCols columns from `col` on. A negative group says that no tiles are left. In wgrad, the group is
// `Summed::matrix`.
struct alignas(16) WorkTile {
  int group, col, row, rows;
  int steps;          // the same for both blocks of a cluster, even if one has no rows
  Operand multicast;  // varies from tile to tile only if Config::kSwitchesMulticast
  Span reduced;       // in wgrad, the rows to sum over
};

}  // namespace moe_gemm
