// The few-token kernel's run-time parameters, and the terms that its files use.
//
// The kernel computes out[row, col] = sum over k of weights[expert, col, k] * source[row, k], with mma.sync. A panel is
// 16 rows of the weights, which take the MMA's M side. Its N side has a place for each token.
//
// A pass multiplies one expert by all the tokens that chose it. If a token repeats an id, its second slot with that
// expert belongs to a second pass, and so on. A piece is 64 bytes of each row of a block's panels. A step is a
// few consecutive pieces of one pass, which a warp loads together and then multiplies.
#pragma once

#include "activations.cuh"
#include "expert_ids.cuh"
#include "router_scores.cuh"
#include "weight_fields.cuh"

namespace moe_gemm {

constexpr int kMostTokens = 8;  // the N extent of an MMA
constexpr int kMostSlots = 64;  // the bits of a mask

struct FewTokensParams {
  ExpertIds ids;
  TopkWeights topk_weights;  // if null, this GEMM counts every slot once; RankedRouting does not read it
  Matrix source, out;
  Matrix preactivation;  // for training; may be null
  const int* slot_rows;  // for each slot, its row of `preactivation`
  // Only a gated activation has a second part. Every stride, and every offset within an expert, fits 31 bits.
  WeightPart parts[2];
  ActivationParams activation;
  int tokens, top_k, cols, depth;
  RouterParams router;  // only for RankedRouting
};

}  // namespace moe_gemm
