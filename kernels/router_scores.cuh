// The arithmetic of routing: the keys that rank a token's experts, and the weights of the chosen ones. router.cu and
// the few-token kernel share it, so that both give the same bits. A whole warp works on one token's row of logits.
#pragma once

#include "common.cuh"

namespace moe_gemm {

struct RouterParams {
  const void* logits;           // [tokens, experts], rows logits_stride apart
  const float* selection_bias;  // [experts], or null
  const uint8_t* token_mask;    // [tokens], or null
  int64_t* ids;                 // [tokens, top_k]
  float* topk_weights;          // [tokens, top_k]
  int64_t tokens, logits_stride;
  int experts, top_k;
  int groups, top_groups;  // groups is 0 if there is no group limit
  int warp_words;          // 32-bit words of shared memory per warp: experts + groups + top_k
  float scale;             // a factor on every topk_weight, unrelated to quantisation
  bool sigmoid, rank_by_score, sum_top_two, normalize_chosen;
};

// A key is an integer that sorts as the float it stands for, because a warp can reduce integers in one instruction. NaN
// sorts highest, as in torch.topk, so that it reaches the output. kTaken marks an entry that is chosen or ruled out. No
// float maps to it, not even -inf, which keeps a token's ids distinct whatever its logits hold.
using Key = uint32_t;
constexpr Key kTaken = 0;
constexpr uint32_t kSign = 1u << 31;

__device__ inline Key to_key(float value) {
  const int bits = __float_as_int(value + 0.0f);  // Adding zero makes -0 tie with +0.
  const Key key = bits ^ (bits >> 31 | kSign);    // This flips the sign, and all the other bits of a negative number.
  return value != value ? ~0u : key;
}

__device__ inline float from_key(Key key) { return __uint_as_float(key & kSign ? key ^ kSign : ~key); }

__device__ inline float warp_max(Key key) { return from_key(__reduce_max_sync(kWholeWarp, key)); }

__device__ inline float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

__device__ inline float sigmoid_score(float logit) { return 1 / (1 + expf(-logit)); }

// Calls visit(expert, logit, bias) for this lane's experts. The loads of a batch are all issued before the first is
// used, so up to 256 experts cost one memory latency.
template <class Logit, class Visit>
__device__ void for_each_expert(const RouterParams& p, const Logit* row, Visit visit) {
  constexpr int kBatch = 8;
  for (int first = lane_index(); first < p.experts; first += 32 * kBatch) {
    Logit logits[kBatch];
    float biases[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int expert = min(first + 32 * i, p.experts - 1);
      logits[i] = row[expert];
      biases[i] = p.selection_bias ? p.selection_bias[expert] : 0;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (first + 32 * i < p.experts) visit(first + 32 * i, float(logits[i]), biases[i]);
  }
}

// The softmax of a logit is exp(logit - peak) / total.
struct Softmax {
  float peak = 0, total = 1;

  __device__ float operator()(float logit) const { return expf(logit - peak) / total; }
};

template <class Logit>
__device__ Softmax softmax_of_row(const RouterParams& p, const Logit* row) {
  Key greatest = kTaken;
  for_each_expert(p, row, [&](int, float logit, float) { greatest = max(greatest, to_key(logit)); });
  const float peak = warp_max(greatest);
  float sum = 0;
  for_each_expert(p, row, [&](int, float logit, float) { sum += expf(logit - peak); });
  return {peak, warp_sum(sum)};
}

// `softmax` must be the row's if the rule ranks by softmax scores.
__device__ inline Key key_of(const RouterParams& p, Softmax softmax, float logit, float bias) {
  return to_key((!p.rank_by_score ? logit : p.sigmoid ? sigmoid_score(logit) : softmax(logit)) + bias);
}

// Whether the keys or the weights depend on the softmax of the whole row.
__device__ inline bool needs_softmax_of_row(const RouterParams& p) {
  return !p.sigmoid && (p.rank_by_score || !p.normalize_chosen);
}

// Lane l calls take(i, topk_weight) for the slots l, l + 32, ..., and asks chosen(i) for the experts of only those.
template <class Logit, class Chosen, class Take>
__device__ void weigh_chosen(const RouterParams& p, const Logit* row, Softmax softmax, Chosen chosen, Take take) {
  if (p.normalize_chosen && !p.sigmoid) {
    // Renormalising a softmax over the chosen experts equals taking it over their logits alone. Subtracting their own
    // maximum, rather than the row's, keeps it from underflowing.
    Key greatest = kTaken;
    for (int i = lane_index(); i < p.top_k; i += 32) greatest = max(greatest, to_key(float(row[chosen(i)])));
    softmax = {warp_max(greatest), 1};
  }
  const auto score = [&](int i) {
    const float logit = float(row[chosen(i)]);
    return p.sigmoid ? sigmoid_score(logit) : softmax(logit);
  };
  float total = 1;
  if (p.normalize_chosen) {
    float sum = 0;
    for (int i = lane_index(); i < p.top_k; i += 32) sum += score(i);
    total = warp_sum(sum) + 1e-20f;  // every sigmoid may have underflowed
  }
  for (int i = lane_index(); i < p.top_k; i += 32) take(i, score(i) / total * p.scale);
}

}  // namespace moe_gemm
