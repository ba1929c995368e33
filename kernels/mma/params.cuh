// The mma kernel's run-time parameters, and the terms that its files use. tiling.cuh defines the operands, A and B.
//
// A takes the M side of mma.sync and B its N side, so a small group wastes little arithmetic. An octet is eight rows of
// B. A warp multiplies 64 rows of A by up to eight octets. Quantised weights cost more to widen than tokens do to read,
// so with them it multiplies 32 rows by up to sixteen.
//
// The MMA gives a lane the sums of an eighth of its warp's rows of A, which are its places. Any rows will do, so it
// takes consecutive ones. It then holds adjacent columns of the output, and an epilogue needs no shared memory. With a
// gate, the kernel numbers A's rows as if gate and up rows alternated, however they are stored.
//
// The main loop walks along k in steps, and a stage is the shared memory that holds one step's operands. With
// quantised weights a step is a few runs of 64 k.
#pragma once

#include "activations.cuh"
#include "low_rank_term.cuh"
#include "segments.cuh"
#include "tiling.cuh"
#include "weight_fields.cuh"

namespace moe_gemm {

constexpr int kRun = 64;

struct MmaParams {
  Plan plan;
  // a[1] holds the up rows of a gate. If k is the concatenation of two parts, a[1] and b[1] hold the second. Both
  // parts of B have the same stride.
  WeightPart a[2];
  Matrix b[2];
  const int *a_index, *b_index;  // for each row of the plan, its row in a gathered operand; otherwise null
  LowRankTerm low_rank;
  Segments segments;
  Matrix out;
  int64_t out_group_bytes;   // in wgrad, each group has a matrix of its own
  Matrix zeroed;             // the output again, if its rows in no group are to be zeroed
  TopkWeights topk_weights;  // per row; each epilogue says what they multiply
  ActivationParams activation;
  Matrix preactivation;  // the activation epilogue writes it, if it is given, and the backward one reads it
  // The backward epilogue's outputs; see activation_grad.cuh.
  Matrix preactivation_grad, weighted_activation;
  float* topk_weight_grads;
  int rows, cols, depth;  // the output's rows and columns, and the length of one part of k
  int col_tiles, accumulate, takes_turns;
};

// A block's tile. It covers `rows` output rows from `row` on, and Config::kTileCols columns from `col` on. A negative
// group says that no tiles are left. In wgrad, the group is `Summed::matrix`.
struct MmaTile {
  int group, col, row, rows;
  Span reduced;  // in wgrad, the rows to sum over
};

// The block's present tile and its next one. They lie in shared memory because the sums leave few registers.
struct TileQueue {
  MmaTile tiles[2];
  int index;   // of the later tile
  int window;  // the first of the plan's problems that later tiles can belong to
};

// Where a thread's sums lie in its block's tile.
template <class C>
struct Position {
  static constexpr int kParts = C::kGated ? 2 : 1;

  __device__ static int first_row_of_a() {
    return threadIdx.x / 32 % C::kColWarps * C::kWarpRowsOfA + lane_index() / 4 * C::kPlaces;
  }
  __device__ static int column(int place) { return first_row_of_a() / kParts + place / kParts; }
  __device__ static constexpr int part(int place) { return place % kParts; }

  // Warps that share columns take turns of 16 rows, so that a short tile keeps them equally busy.
  __device__ static int first_row() { return C::kRowWarps == 1 ? 0 : threadIdx.x / 32 / C::kColWarps * 16; }
  __device__ static constexpr int octet_offset(int octet) { return octet / 2 * 16 * C::kRowWarps + octet % 2 * 8; }
  __device__ static int row(int octet, int i) { return first_row() + octet_offset(octet) + lane_index() % 4 * 2 + i; }
};

// values[place / 2][octet][2 * (place % 2) + i] belongs to Position's column(place) and row(octet, i).
template <class C>
struct TileSums {
  float values[C::kPlaces / 2][C::kOctets][4] = {};

  __device__ float& at(int place, int octet, int i) { return values[place / 2][octet][2 * (place % 2) + i]; }
  __device__ float at(int place, int octet, int i) const { return values[place / 2][octet][2 * (place % 2) + i]; }
};

}  // namespace moe_gemm
