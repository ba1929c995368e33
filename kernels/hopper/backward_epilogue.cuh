// The epilogue of the layer's first backward GEMM, G = d_out w_out. It recomputes the activation H from the saved
// pre-activations, so the forward pass has to save neither H nor the experts' outputs. activation_grad.cuh has the
// arithmetic.
//
// That work takes about as long as a main loop of 2048 k, so the consumers only hand G over and go on to their next
// tile. A further warpgroup, the differentiator, does the rest meanwhile.
#pragma once

#include "activation_grad.cuh"
#include "hopper/epilogues.cuh"

namespace moe_gemm {

// One chunk of rows at a time passes through the staging buffers, of which each atom has one.
template <class C>
struct HandOver {
  static constexpr int kChunkRows = TileStore<C>::kChunkRows;
  static_assert(C::kStoreBuffers == C::kAtoms && C::kWidth % kChunkRows == 0);
  enum NamedBarrier { kEmpty = 2, kFull };  // TileStore uses 0 and 1.

  __device__ static void signal(NamedBarrier id) {
    compiler_fence();
    cutlass::arch::NamedBarrier::arrive(128 * (C::kConsumers + 1), id);
  }

  __device__ static void wait(NamedBarrier id) {
    cutlass::arch::NamedBarrier::sync(128 * (C::kConsumers + 1), id);
    compiler_fence();
  }
};

template <class C>
struct BackwardEpilogue {
  const GemmParams& p;
  const WorkTile& work;
  const int consumer;

  CUTLASS_DEVICE void finish(Accumulators<C>& acc, TileStore<C>& store) const {
#pragma unroll
    for (int first = 0; first < C::kWidth; first += HandOver<C>::kChunkRows) {
      if (first >= work.rows) break;
      HandOver<C>::wait(HandOver<C>::kEmpty);
#pragma unroll
      for (int atom = 0; atom < C::kAtoms; ++atom, store.next_buffer())
        store.stage(first, work.rows, [&](int i) { return acc.sums[atom][i]; });
      HandOver<C>::signal(HandOver<C>::kFull);
    }
  }
};

// One tile of the differentiator's. A thread has eight adjacent columns, and a pass takes one row for each thread.
//
// Loads, stores and shuffles queue behind the WGMMAs' shared-memory traffic, and hold their registers meanwhile. So
// each turn of the loop issues all of them together, for other passes than the one that it computes.
template <class C>
class Differentiator {
  using Output = typename C::Output;
  static constexpr int kParts = C::Activation::kGated ? 2 : 1, kChunkRows = HandOver<C>::kChunkRows;
  static constexpr int kRowThreads = 8 * C::kPanels, kPassRows = 128 / kRowThreads, kPasses = C::kWidth / kPassRows;
  static constexpr int kPrefetchedPasses = 4;
  static constexpr int kShuffles = 3;  // that add up the eight threads of a panel's row
  const GemmParams& p;
  const WorkTile& work;
  const int first_row = threadIdx.x % 128 / kRowThreads, panel = threadIdx.x % kRowThreads / 8,
            vector = threadIdx.x % 8;
  const int col = panel_column<C>(work, panel) + 8 * vector;

  struct Inputs {
    uint4 grad, saved[kParts];
    float topk_weight;
  };

  __device__ int row_of(int pass) const { return work.row + first_row + pass * kPassRows; }
  __device__ bool is_live(int pass) const {
    return unsigned(first_row + pass * kPassRows) < (col < p.cols ? work.rows : 0);
  }

  __device__ const uint4* saved_at(int pass, int part) const {
    return p.preactivation.at<uint4>(row_of(pass), unsigned(part * p.cols + col) / 8);
  }

  // Moves an address on to the next pass. Hiding its value makes it keep a register of its own. Otherwise every address
  // would be computed just before its use, in a register that the last load or store still holds.
  template <class T>
  __device__ static void advance(T*& address, int64_t row_bytes) {
    asm volatile("add.s64 %0, %0, %1;" : "+l"(address) : "l"(kPassRows * row_bytes));
  }

  __device__ void take_over(const Shared<C>& s, uint4 (&grads)[kPasses]) const {
    const char* staged = s.staging[panel / C::kAtoms][panel % C::kAtoms];
#pragma unroll 1
    for (int first = 0; first < work.rows; first += kChunkRows) {
      HandOver<C>::signal(HandOver<C>::kEmpty);
      HandOver<C>::wait(HandOver<C>::kFull);
#pragma unroll
      for (int i = 0; i < kChunkRows / kPassRows; ++i) {
        const int line = first_row + i * kPassRows;
        grads[first / kPassRows + i] =
            *reinterpret_cast<const uint4*>(staged + line * kLineBytes + (vector ^ line % 8) * 16);
      }
    }
  }

 public:
  __device__ Differentiator(const GemmParams& p, const WorkTile& work) : p(p), work(work) {}

  CUTLASS_DEVICE void run(const Shared<C>& s) const {
    // Shared memory could hold a whole tile only at the cost of a stage. This array is in local memory, and so in L2.
    uint4 grads[kPasses];
    // Each of a row's threads holds the weight for one pass.
    static_assert(kPasses <= kRowThreads);
    const int weighed = min(row_of(threadIdx.x % kRowThreads), work.row + work.rows - 1);
    const float topk_weight = p.output_topk_weights ? p.output_topk_weights.at<Output>(weighed) : 1;
    take_over(s, grads);
    const int passes = div_up(work.rows, kPassRows);
    Inputs next = {};
    ActivationGrads results = {};
    // Of topk_weight_grad. Each is one pass older, and one shuffle further, than the one before it.
    float sums[kShuffles + 1] = {};
    // Each address is that of the turn before the first. Two neighbours prefetch a sector of each part.
    constexpr int kBefore = -kPrefetchedPasses - 1, kSumLag = 1 + kShuffles;
    GradTargets<C> targets(p, row_of(kBefore - 1), col);
    float* total = p.topk_weight_grads + (int64_t(col / kPanelRows) * p.rows + row_of(kBefore - kSumLag));
    const uint4 *gate = saved_at(kBefore + 1, 0), *up = saved_at(kBefore + 1, kParts - 1);
    const uint4* later = saved_at(kBefore + kPrefetchedPasses, vector % kParts);
#pragma unroll 1
    for (int pass = kBefore + 1; pass < passes + kSumLag; ++pass) {
      const Inputs inputs = next;
      advance(targets.weighted_activation, p.weighted_activation.row_bytes);
      for (uint4*& target : targets.preactivation_grad) advance(target, p.preactivation_grad.row_bytes);
      advance(gate, p.preactivation.row_bytes), advance(up, p.preactivation.row_bytes);
      advance(later, p.preactivation.row_bytes);
      advance(total, sizeof(float));

      targets.store_if(is_live(pass - 1), p, results);
      if (p.topk_weight_grads && vector == 0 && is_live(pass - kSumLag)) __stwb(total, sums[kShuffles]);
      if (is_live(pass + kPrefetchedPasses)) asm volatile("prefetch.global.L2 [%0];" ::"l"(later));
      if (is_live(pass + 1)) {
        next.grad = grads[pass + 1], next.saved[0] = __ldg(gate);
        if (kParts == 2) next.saved[kParts - 1] = __ldg(up);
      }
      next.topk_weight = __shfl_sync(kWholeWarp, topk_weight, pass + 1, kRowThreads);
      float others[kShuffles];
#pragma unroll
      for (int i = 0; i < kShuffles; ++i) others[i] = __shfl_xor_sync(kWholeWarp, sums[i], 1 << i);

      if (unsigned(pass) < passes)
        results = differentiate<C>(p.activation, unpack<Output>(inputs.grad), inputs.saved, inputs.topk_weight);
#pragma unroll
      for (int i = kShuffles; i > 0; --i) sums[i] = sums[i - 1] + others[i - 1];
      sums[0] = is_live(pass) ? results.topk_weight_grad : 0;
    }
  }
};

template <class C>
CUTLASS_DEVICE void run_differentiator(const GemmParams& p, Shared<C>& s) {
  wait_for_previous_kernel();
  QueueState queue_state{0};
  for (WorkTile work; s.queue.template pop<true>(queue_state, work);)
    if (work.rows > 0) Differentiator<C>(p, work).run(s);
}

}  // namespace moe_gemm
