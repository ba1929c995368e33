// The routing policy for one token whose experts are still to be chosen. Both GEMMs rank its logits themselves, which
// takes less time than a launch of router.cu. It has the interface of GivenRouting, in passes.cuh.
//
// With one token, each slot is a pass of its own. There is no group limit, and top_k is at most 32.
#pragma once

#include "few_tokens/passes.cuh"

namespace moe_gemm {

// One warp's walk through the experts, from the best down.
//
// A Rank is an expert's key with the complement of its id in the low bits. So ranks are distinct, ties go to the lower
// id, and one reduction finds both the best key and its owner. The key of a 16-bit logit has bits to spare for the id,
// and fits a uint32_t. An FP32 logit, or one with a selection bias, needs a uint64_t.
template <class Logit, class Rank, int LaneExperts>
class Ranking {
  static constexpr bool kIsWide = sizeof(Rank) == 8;
  static constexpr uint32_t kIdMask = 0xfff;
  static_assert(32 * LaneExperts <= kIdMask && (kIsWide || sizeof(Logit) == 2));
  Rank ranks[LaneExperts], last = 0;

 public:
  __device__ Ranking(const RouterParams& p, Softmax softmax) {
    Logit logits[LaneExperts];
    float biases[LaneExperts];
#pragma unroll
    for (int i = 0; i < LaneExperts; ++i) {
      const int id = min(32 * i + lane_index(), p.experts - 1);
      logits[i] = static_cast<const Logit*>(p.logits)[id];
      biases[i] = kIsWide && p.selection_bias ? p.selection_bias[id] : 0;
    }
#pragma unroll
    for (int i = 0; i < LaneExperts; ++i) {
      const int id = 32 * i + lane_index();
      if constexpr (kIsWide)
        ranks[i] = Rank(key_of(p, softmax, float(logits[i]), biases[i])) << 32 | kIdMask - id;
      else
        ranks[i] = to_key(float(logits[i])) & ~kIdMask | kIdMask - id;
      if (id >= p.experts) ranks[i] = 0;
    }
  }

  // Returns the id of the greatest rank below the last one. Subtracting the last one wraps the lower ranks around to
  // the top, so none need be struck out.
  __device__ int next() {
    Rank best = ranks[0] - last;
#pragma unroll
    for (int i = 1; i < LaneExperts; ++i) best = max(best, ranks[i] - last);
    if constexpr (kIsWide) {
      const uint32_t own = best >> 32, high = __reduce_max_sync(kWholeWarp, own);
      last += Rank(high) << 32 | __reduce_max_sync(kWholeWarp, own == high ? uint32_t(best) : 0u);
    } else {
      last += __reduce_max_sync(kWholeWarp, best);
    }
    return ~last & kIdMask;
  }
};

template <class Logit, class Rank, int LaneExperts>
class RankedRouting {
  struct Slot {
    int id;  // -1 if the token is masked
    float weight;
  };

  __device__ static Slot* slots() {
    __shared__ Slot shared[32];
    return shared;
  }

  // Lane i gets slot i, if i < count. The weights need every slot, and are 1 unless `weighs` is set.
  __device__ static Slot choose(const RouterParams& p, int count, bool weighs) {
    const auto* row = static_cast<const Logit*>(p.logits);
    const bool is_masked = p.token_mask && !*p.token_mask;
    Softmax softmax;
    if ((weighs || (sizeof(Rank) == 8 && p.rank_by_score)) && needs_softmax_of_row(p)) softmax = softmax_of_row(p, row);
    Ranking<Logit, Rank, LaneExperts> ranking(p, softmax);
    Slot own = {-1, 1};
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const int id = ranking.next();
      if (i == lane_index()) own.id = id;
    }
    if (weighs) weigh_chosen(p, row, softmax, [&](int) { return own.id; }, [&](int, float w) { own.weight = w; });
    return is_masked ? Slot{-1, 0} : own;
  }

  // As ExpertIds does for an id in memory.
  __device__ static int mapped(const ExpertIds& ids, int64_t id) {
    if (ids.map.data) id = id >= 0 && id < ids.map_size ? ids.map[id] : -1;
    return id >= 0 && id < ids.experts ? int(id) : -1;
  }

 public:
  int expert;
  const Slot* own;

  // A block ranks only as far as its own slot, unless the topk_weights scale the input. One warp does it, since more
  // would only queue for the integer units.
  __device__ static RankedRouting for_slot(const FewTokensParams& p, int warp, int slot) {
    if (warp == 0) slots()[lane_index()] = choose(p.router, p.topk_weights ? p.top_k : slot + 1, bool(p.topk_weights));
    __syncthreads();
    return {mapped(p.ids, slots()[slot].id), slots() + slot};
  }

  __device__ int expert_of(int) const { return expert; }

  __device__ Pass pass_of(int slot, int) const { return {expert, true, lane_index() == 0 ? slot : -1}; }

  template <class Element>
  __device__ float topk_weight_of(int) const {
    return own->weight;
  }

  // This comes before the PDL wait. The logits are complete, since the first GEMM has waited for them.
  template <class Element, int Warps>
  __device__ static int fill(PassTable& table, const FewTokensParams& p, int warp) {
    const int slot = lane_index();
    int expert = -1;
    if (warp == 0) {
      const Slot own = slots()[slot] = choose(p.router, p.top_k, true);
      expert = mapped(p.ids, own.id);
      const unsigned live = __ballot_sync(kWholeWarp, expert >= 0);
      if (expert >= 0) table.entries[__popc(live & (1u << slot) - 1)] = {expert, slot};
#pragma unroll
      for (int token = 0; token < kMostTokens; ++token) {
        table.slots[slot][token] = token == 0 ? slot : -1;
        table.topk_weights[slot][token] = p.topk_weights ? own.weight : 1;
      }
    }
    // The shuffle tells the compiler that the warp agrees, which saves up to ten registers in the main loop.
    return __shfl_sync(kWholeWarp, __syncthreads_count(expert >= 0), 0);
  }

  // This must follow the PDL wait, since the results may lie in memory that the first GEMM still reads.
  __device__ static void publish(const FewTokensParams& p, int warp) {
    const int slot = lane_index();
    if (blockIdx.x == 0 && warp == 0 && slot < p.top_k)
      p.router.ids[slot] = slots()[slot].id, p.router.topk_weights[slot] = slots()[slot].weight;
  }
};

}  // namespace moe_gemm
