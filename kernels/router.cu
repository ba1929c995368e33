// The router: picks each token's top-k experts from its logits, and writes their ids and topk_weights. sort.cu then
// sorts that choice by expert.
//
// One warp serves one token, so nothing waits on a block-wide barrier. The macro LOGIT is the logits' type, and every
// other option is chosen at run time. In this file a group is a set of experts, as in group-limited routing.
#include "router_scores.cuh"

namespace moe_gemm {

using Logit = LOGIT;

// Finds the `wanted` greatest keys, one per round, and overwrites them with kTaken. Ties go to the lower index. The
// lane that owns a winner calls take(rank, index). Lane l touches only keys l, l + 32, ..., so the rounds need no
// barrier.
template <class Take>
__device__ void take_greatest(Key* keys, int count, int wanted, Take take) {
  for (int rank = 0; rank < wanted; ++rank) {
    Key best = kTaken;
    int index = 0;
    for (int i = lane_index(); i < count; i += 32) {
      const Key key = keys[i];
      if (key > best) best = key, index = i;
    }
    const Key greatest = __reduce_max_sync(kWholeWarp, best);
    const int winner = __reduce_min_sync(kWholeWarp, best == greatest ? index : count);
    if (winner % 32 == lane_index()) {
      keys[winner] = kTaken;
      take(rank, winner);
    }
  }
  __syncwarp();
}

// Rules out every expert that is not in one of the `top_groups` best groups. A group is ranked by its best key, or by
// the sum of its best two.
__device__ inline void limit_to_groups(const RouterParams& p, Key* keys, Key* group_keys) {
  const int size = p.experts / p.groups;
  __syncwarp();
  for (int group = lane_index(); group < p.groups; group += 32) {
    Key first = kTaken, second = kTaken;
    for (int i = 0; i < size; ++i) {
      const Key key = keys[group * size + i];
      second = max(second, min(first, key));
      first = max(first, key);
    }
    group_keys[group] = p.sum_top_two ? to_key(from_key(first) + from_key(second)) : first;
  }
  take_greatest(group_keys, p.groups, p.top_groups, [](int, int) {});
  for (int expert = lane_index(); expert < p.experts; expert += 32)
    if (group_keys[expert / size] != kTaken) keys[expert] = kTaken;
}

extern "C" __global__ void __launch_bounds__(128) route_tokens(const __grid_constant__ RouterParams p) {
  extern __shared__ uint32_t shared[];
  release_next_kernel();
  wait_for_previous_kernel();
  const int warp = threadIdx.x / 32;
  const int64_t token = int64_t(blockIdx.x) * (blockDim.x / 32) + warp;
  if (token >= p.tokens) return;
  const int64_t first_slot = token * p.top_k;
  if (p.token_mask && !p.token_mask[token]) {
    for (int i = lane_index(); i < p.top_k; i += 32) p.ids[first_slot + i] = -1, p.topk_weights[first_slot + i] = 0;
    return;
  }
  const Logit* row = static_cast<const Logit*>(p.logits) + token * p.logits_stride;
  Key* keys = shared + warp * p.warp_words;
  Key* group_keys = keys + p.experts;
  uint32_t* chosen = group_keys + p.groups;

  Softmax softmax;
  if (needs_softmax_of_row(p)) softmax = softmax_of_row(p, row);
  for_each_expert(p, row, [&](int expert, float logit, float bias) { keys[expert] = key_of(p, softmax, logit, bias); });
  if (p.groups) limit_to_groups(p, keys, group_keys);
  take_greatest(keys, p.experts, p.top_k, [&](int rank, int expert) { chosen[rank] = expert; });
  weigh_chosen(
      p, row, softmax, [&](int i) { return chosen[i]; },
      [&](int i, float weight) { p.ids[first_slot + i] = chosen[i], p.topk_weights[first_slot + i] = weight; });
}

}  // namespace moe_gemm
