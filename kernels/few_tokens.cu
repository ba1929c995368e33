// The layer for a few tokens, in two launches of this kernel. Read few_tokens/params.cuh first, which defines the
// terms.
//
// In the first GEMM, a block takes some columns of one slot, and only a pass's first slot has work to do. In the
// second, a block takes some columns through every pass, which also sums each token's slots. In both, the warps take
// the steps in turn, and add their sums in a fixed order at the end. No block waits for another.
//
// The routing is given as ids and weights, or, if the macro LOGIT is defined, as one token's logits.
#include "cutlass_setup.cuh"

#include <cute/util/type_traits.hpp>

#include "few_tokens/passes.cuh"
#include "few_tokens/ranked_routing.cuh"
#include "few_tokens/step.cuh"
#include "formats/int4.cuh"
#include "formats/mxfp4.cuh"
#include "formats/nvfp4.cuh"

namespace moe_gemm {

struct Config {
  using Element = ELEMENT;
  using Activation = ACTIVATION;
  using Stored = Storage<SCALE, GROUP, HAS_ZEROS>;  // of 4-bit weights
  using Decoder = DECODER<Element, Stored>;
#ifdef LOGIT
  using Routing = RankedRouting<LOGIT, RANK, LANE_EXPERTS>;
#else
  using Routing = GivenRouting;
#endif
  static constexpr bool kIsFirst = IS_FIRST, kGated = kIsFirst && Activation::kGated;
  static constexpr bool kWholeLines = WHOLE_LINES, kPrefetches = PREFETCHES;
  static constexpr int kBits = BITS, kWarps = WARPS, kPanels = PANELS, kPieces = PIECES;
  static constexpr int kLaneDepth = 128 / kBits, kStepDepth = kPieces * 4 * kLaneDepth;
  static constexpr int kCols = kPanels * (kGated ? 8 : 16);
  static_assert(kPanels <= kWarps);
};

// Runs this warp's share of `count` steps. `ready` comes after its first weights are requested, and before any tokens.
// It returns whether to go on.
//
// The loop must carry the loads from one turn to the next, or ptxas would move each down to its use. It then tracks
// them all with one counter, so loading a second step ahead would gain nothing: other warps fill the waits.
template <class C, class LoadWeights, class Ready, class LoadTokens, class Multiply>
__device__ void run_steps(const FewTokensParams& p, int warp, int count, LoadWeights load_weights, Ready ready,
                          LoadTokens load_tokens, Multiply multiply) {
  Step<C> step(p);
  if (warp < count) load_weights(step, warp);
  if (!ready() || warp >= count) return;
  load_tokens(step);
#pragma unroll 1
  for (int next = warp + C::kWarps;; next += C::kWarps) {
    multiply(step);
    if (next >= count) break;
    load_weights(step, next);
    load_tokens(step);
  }
}

// Warp w gets the block's totals for panel w. Returns false in the warps that have no panel.
template <class C>
__device__ bool add_warps(const Sums<C>& sums, int warp, float (&totals)[4]) {
  __shared__ float4 parts[C::kWarps][C::kPanels][32];
#pragma unroll
  for (int panel = 0; panel < C::kPanels; ++panel) {
    const float (&own)[4] = sums.values[panel];
    parts[warp][panel][lane_index()] = {own[0], own[1], own[2], own[3]};
  }
  __syncthreads();
  if (warp >= C::kPanels) return false;
#pragma unroll
  for (int other = 0; other < C::kWarps; ++other) {
    const float4 part = parts[other][warp][lane_index()];
    totals[0] += part.x, totals[1] += part.y, totals[2] += part.z, totals[3] += part.w;
  }
  return true;
}

// Returns a bias as its bits, so that the caller need not wait for the load.
template <class C>
__device__ uint16_t bias_of(const FewTokensParams& p, int expert, int first_col, int panel, int half) {
  const Bias& bias = part_of<C>(p, half).bias;
  const int col = column_of<C>(first_col, panel, half);
  return bias.data && col < p.cols ? bias.at(expert, 0, col) : 0;
}

// out[slot] = activation(topk_weight * product + bias)
template <class C>
__device__ void first_gemm(const FewTokensParams& p, int warp) {
  using Element = typename C::Element;
  const unsigned strips = div_up(p.cols, C::kCols), slot = blockIdx.x / strips, token = slot / p.top_k;
  const int first_col = blockIdx.x % strips * C::kCols;
  const RowOffsets<C> offsets(p, first_col);
  // The second GEMM reads the ids and the weights before its own wait, so it must not start before this wait is over.
  // The condition always holds. It keeps ptxas from moving the divisions above to after the wait.
  if (token < p.tokens) wait_for_previous_kernel();
  release_next_kernel();
  const auto routing = C::Routing::for_slot(p, warp, slot);
  const int expert = routing.expert_of(slot);
  if (expert < 0) return;
  Pass pass;
  int source_row;
  uint16_t biases[2] = {};
  Sums<C> sums;
  run_steps<C>(
      p, warp, div_up(p.depth, C::kStepDepth),
      [&](Step<C>& step, int number) { step.load_weights(offsets, expert, number); },
      [&] {  // Most slots lead their pass, so their first weights do not wait to learn that.
        pass = routing.pass_of(slot, token);
        source_row = __shfl_sync(kWholeWarp, pass.slot, lane_index() / 4) >= 0 ? lane_index() / 4 : -1;
        if (p.parts[0].bias.data && warp < C::kPanels)
          for (int half : {0, 1}) biases[half] = bias_of<C>(p, expert, first_col, warp, half);
        return pass.is_led;
      },
      [&](Step<C>& step) { step.load_tokens(source_row); },
      [&](Step<C>& step) { step.multiply([&](int panel, int i, float term) { sums.values[panel][i] += term; }); });
  float totals[4] = {};
  if (!pass.is_led || !add_warps(sums, warp, totals)) return;
  const float topk_weight = routing.template topk_weight_of<Element>(pass.slot);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    totals[i] = totals[i] * __shfl_sync(kWholeWarp, topk_weight, token_of(i)) + float(Element::bitcast(biases[i / 2]));
  const int rows[] = {__shfl_sync(kWholeWarp, pass.slot, token_of(0)), __shfl_sync(kWholeWarp, pass.slot, token_of(1))};
#pragma unroll
  for (int i = 0; i < (C::kGated ? 2 : 4); ++i) {
    const int row = rows[i % 2], col = column_of<C>(first_col, warp, i / 2);
    const int place = C::kBits == 4 ? col / 8 * 8 + col % 4 * 2 + col % 8 / 4 : col;  // see Step::multiply_as
    const float value = C::Activation::evaluate(p.activation, totals[i], totals[i | 2]).value;
    if (row < 0 || col >= p.cols) continue;
    *p.out.at<Element>(row, place) = Element(value);
    if (p.preactivation.data) {
      Element* saved = p.preactivation.at<Element>(p.slot_rows[row], col);
      saved[0] = Element(totals[i]);
      if (C::kGated) saved[p.cols] = Element(totals[i | 2]);
    }
  }
}

// Adds terms of one pass to the sums, each times its token's topk_weight.
template <class C>
class WeightedAdd {
  Sums<C>& sums;
  float weights[2];
  bool chose[2];

 public:
  __device__ WeightedAdd(Sums<C>& sums, const PassTable& table, int leader) : sums(sums) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      weights[i] = table.topk_weights[leader][token_of(i)], chose[i] = table.slots[leader][token_of(i)] >= 0;
  }

  // An expert may hold NaN, so a weight of zero would not keep it from the tokens that did not choose it.
  __device__ void operator()(int panel, int i, float term) const {
    if (chose[i % 2]) sums.values[panel][i] += weights[i % 2] * term;
  }
};

// out[token] = sum over its slots of topk_weight * (product + bias)
template <class C>
__device__ void second_gemm(const FewTokensParams& p, int warp) {
  using Element = typename C::Element;
  __shared__ PassTable table;
  release_next_kernel();
  const int passes = C::Routing::template fill<Element, C::kWarps>(table, p, warp), first_col = blockIdx.x * C::kCols;
  const RowOffsets<C> offsets(p, first_col);
  Sums<C> sums;
#pragma unroll 1
  for (int pass = warp; p.parts[0].bias.data && pass < passes; pass += C::kWarps) {
    const auto [expert, leader] = table.entries[pass];
    const WeightedAdd<C> add(sums, table, leader);
#pragma unroll
    for (int i = 0; i < 4 * C::kPanels; ++i)
      add(i / 4, i % 4, float(Element::bitcast(bias_of<C>(p, expert, first_col, i / 4, i % 4 / 2))));
  }
  // Multiplying by the reciprocal divides exactly, since the host keeps kMostSlots * pass_steps^2 below 2^31.
  const uint32_t pass_steps = div_up(p.depth, C::kStepDepth), reciprocal = 0x7fffffffu / pass_steps + 1;
  const auto pass_of_step = [&](int number) -> int { return __umulhi(2 * number, reciprocal); };
  int leader;
  run_steps<C>(
      p, warp, passes * pass_steps,
      [&](Step<C>& step, int number) {
        const int pass = pass_of_step(number);
        step.load_weights(offsets, table.entries[pass].expert, number - pass * pass_steps);
        leader = table.entries[pass].leader;
      },
      [&] {  // The first weights arrive while the first GEMM ends, and so may those of the warp's second step.
        if (const int number = warp + C::kWarps, pass = pass_of_step(number); C::kPrefetches && pass < passes)
          Step<C>(p).prefetch_weights(offsets, table.entries[pass].expert, number - pass * pass_steps);
        wait_for_previous_kernel();
        return true;
      },
      [&](Step<C>& step) { step.load_tokens(table.slots[leader][lane_index() / 4]); },
      [&](Step<C>& step) { step.multiply(WeightedAdd<C>(sums, table, leader)); });
  C::Routing::publish(p, warp);
  float totals[4] = {};
  if (!add_warps(sums, warp, totals)) return;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int col = column_of<C>(first_col, warp, i / 2);
    if (token_of(i) < p.tokens && col < p.cols) *p.out.at<Element>(token_of(i), col) = Element(totals[i]);
  }
}

// Before SM90, ptxas would spill in a kernel that ranks, to fit one more block on an SM. A bound of one block stops
// that. Zero is no bound.
constexpr int kLeastBlocks = __CUDA_ARCH__ < 900 && !cute::is_same_v<Config::Routing, GivenRouting>;

extern "C" __global__ void __launch_bounds__(32 * WARPS, kLeastBlocks)
    few_tokens(const __grid_constant__ FewTokensParams p) {
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);  // This tells the compiler that the warp agrees.
  Config::kIsFirst ? first_gemm<Config>(p, warp) : second_gemm<Config>(p, warp);
}

}  // namespace moe_gemm
