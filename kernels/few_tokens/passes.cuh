// Finds the passes from the ids. Every warp works them out for itself, so no plan goes through global memory.
#pragma once

#include "few_tokens/params.cuh"

namespace moe_gemm {

// The pass that a slot belongs to. Lane t has the fields of token t.
struct Pass {
  int expert;
  bool is_led;  // whether the slot is the pass's first; never so for a skipped slot
  int slot;     // the token's slot in this pass, or -1
};

// All of a call's passes, in shared memory.
struct PassTable {
  struct alignas(8) Entry {
    int expert, leader;
  } entries[kMostSlots];  // in the order of their leading slots
  // The rest is indexed by the leading slot, and then by the token.
  alignas(8) float topk_weights[kMostSlots][kMostTokens];
  alignas(8) int slots[kMostSlots][kMostTokens];
  int led_experts[kMostSlots];  // -1 for a slot that leads no pass
};

// The routing policy for ids and topk_weights that lie in memory.
class GivenRouting {
  const FewTokensParams& p;
  int experts[kMostSlots / 32];

 public:
  __device__ explicit GivenRouting(const FewTokensParams& p) : p(p) {
#pragma unroll
    for (int i = 0; i < kMostSlots / 32; ++i) {
      const int slot = 32 * i + lane_index();
      experts[i] = slot < p.tokens * p.top_k ? p.ids[slot] : -1;
    }
  }

  // What a block of the first GEMM needs to know about its slot. The whole block must call it.
  __device__ static GivenRouting for_slot(const FewTokensParams& p, int, int) { return GivenRouting(p); }

  // The whole warp must call these two, with one slot.
  __device__ int expert_of(int slot) const {
    return __shfl_sync(kWholeWarp, slot < 32 ? experts[0] : experts[1], slot % 32);
  }

  __device__ Pass pass_of(int slot, int token) const {
    const int expert = expert_of(slot);
    const uint64_t same = __ballot_sync(kWholeWarp, experts[0] == expert) |
                          uint64_t(__ballot_sync(kWholeWarp, experts[1] == expert)) << 32;
    const int repeats = __popcll((same & (1ull << slot) - 1) >> token * p.top_k), first = lane_index() * p.top_k;
    uint64_t own = lane_index() < p.tokens && expert >= 0 ? same >> first & ~0ull >> (64 - p.top_k) : 0;
#pragma unroll 1
    for (int i = 0; i < repeats; ++i) own &= own - 1;
    const int first_token = __ffs(__ballot_sync(kWholeWarp, own != 0)) - 1;
    return {expert, first_token == token, own ? first + __ffsll(own) - 1 : -1};
  }

  template <class Element>
  __device__ float topk_weight_of(int slot) const {
    return p.topk_weights && slot >= 0 ? p.topk_weights.at<Element>(slot) : 1;
  }

  // For the second GEMM. The whole block must call it. Returns the number of passes.
  template <class Element, int Warps>
  __device__ static int fill(PassTable& table, const FewTokensParams& p, int warp) {
    const GivenRouting routing(p);
    const int count = p.tokens * p.top_k, lane = lane_index();
#pragma unroll 1
    for (int slot = warp; slot < count; slot += Warps) {
      const Pass pass = routing.pass_of(slot, slot / p.top_k);
      if (lane == 0) table.led_experts[slot] = pass.is_led ? pass.expert : -1;
      if (pass.is_led && lane < kMostTokens)
        table.slots[slot][lane] = pass.slot,
        table.topk_weights[slot][lane] = routing.topk_weight_of<Element>(pass.slot);
    }
    __syncthreads();
    int passes = 0;
#pragma unroll
    for (int first = 0; first < kMostSlots; first += 32) {
      const int expert = first + lane < count ? table.led_experts[first + lane] : -1;
      const unsigned leaders = __ballot_sync(kWholeWarp, expert >= 0);
      if (warp == 0 && expert >= 0) table.entries[passes + __popc(leaders & (1u << lane) - 1)] = {expert, first + lane};
      passes += __popc(leaders);
    }
    __syncthreads();
    return passes;
  }

  // Writes out the routing, which here the caller already has.
  __device__ static void publish(const FewTokensParams&, int) {}
};

}  // namespace moe_gemm
