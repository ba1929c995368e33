// The grouped GEMM for Hopper (SM90): one persistent kernel with warp specialisation. NVRTC compiles a variant of it
// for each set of the macros that Config reads. Read hopper/params.cuh first, which defines the operands and the terms.
//
// Warpgroup 0 is the producer. Its warp 0 picks tiles (scheduler.cuh), and its warp 1 loads one operand by TMA
// (loads.cuh). If the other operand is gathered, warps 2 and 3 gather it. Otherwise warp 2 loads it by TMA, and warp 3
// zeroes the output rows that belong to no group (zero_rows.cuh).
//
// The next one or two warpgroups are the consumers. For each tile they run the main loop (mainloop.cuh) and then an
// epilogue (epilogues.cuh). The warps hand tiles and stages to each other through mbarriers (pipeline.cuh).
// The backward epilogue has a last warpgroup of its own (backward_epilogue.cuh).
#include "cutlass_setup.cuh"

#include <cutlass/arch/reg_reconfig.h>

#include "formats/int4.cuh"
#include "formats/mxfp4.cuh"
#include "formats/nvfp4.cuh"
#include "hopper/backward_epilogue.cuh"
#include "hopper/loads.cuh"
#include "hopper/low_rank.cuh"
#include "hopper/mainloop.cuh"
#include "hopper/b_on_m_epilogues.cuh"
#include "hopper/scheduler.cuh"
#include "zero_rows.cuh"

namespace moe_gemm {

// The compile-time description of a variant, which the templates in hopper/ take as their parameter C.
struct Config {
  using Element = ELEMENT;
  using Output = OUTPUT;
  using Activation = ACTIVATION;
  template <class C>
  using Epilogue = EPILOGUE<C>;
  using Stored = Storage<SCALE, GROUP, HAS_ZEROS>;  // of 4-bit weights
  using Decoder = DECODER<Element, Stored>;
  static constexpr bool kScalesStraddle = SCALES_STRADDLE;            // see ScaleWindow
  static constexpr bool kScalesEndMidVector = SCALES_END_MID_VECTOR;  // see WindowLoad
  static constexpr Ragged kRagged = Ragged::RAGGED;
  static constexpr Major kMajorA = Major::MAJOR_A, kMajorB = Major::MAJOR_B;
  static constexpr Operand kGathered = Operand::GATHERED, kMulticast = Operand::MULTICAST;
  static constexpr Gate kGate = Gate::GATE;
  static constexpr Promotion kPromotion = Promotion::PROMOTION;
  static constexpr bool kBOnM = B_ON_M;
  static constexpr int kConsumers = CONSUMERS;   // consumer warpgroups
  static constexpr int kAtoms = ATOMS;           // panels of A per consumer
  static constexpr int kWidth = WIDTH;           // the most rows of B in a block's tile
  static constexpr int kWidthStep = WIDTH_STEP;  // a tile's WGMMA width is a multiple of this
  static constexpr int kBoxRows = BOX_ROWS;      // rows in one TMA copy of a K-major B
  static constexpr int kLinesB = LINES_B;        // lines that a row of B has in a step
  static constexpr bool kSplitsK = SPLITS_K;     // see split_k.cuh
  static constexpr bool kPermutes = PERMUTES;    // see row_of_panel()
  static constexpr bool kAddsLowRank = ADDS_LOW_RANK;
  static constexpr int kStages = STAGES, kScaleBuffers = SCALE_BUFFERS;
  static constexpr int kStoreLines = STORE_LINES;  // lines in each of the epilogue's staging buffers

  static constexpr bool kActivates = !cute::is_void_v<Activation>;
  static constexpr bool kDecodes = !cute::is_void_v<Decoder>;
  static constexpr int kDepth = kLinesB * kLineBytes / sizeof(Element);  // elements of k in a step
  static constexpr int kRowBytesA = kDecodes ? kDepth / 2 : kLineBytes;  // of a row in a step
  // Whether a whole warp copies scales beside the operands.
  static constexpr bool kHasScales = kPromotion == Promotion::Scaled || kDecodes;
  static constexpr int kStoreBuffers = 2;
  static constexpr int kPanels = (kSplitsK ? 1 : kConsumers) * kAtoms;
  // The output columns in a block's tile. With a split gate, a gate panel and its up panel yield the same columns.
  static constexpr int kTileCols = (kGate == Gate::Split ? kPanels / 2 : kPanels) * kPanelRows;
  static constexpr int kCluster = kMulticast == Operand::None ? 1 : 2;
  // Whether the scheduler may multicast A instead of B for some tiles.
  static constexpr bool kSwitchesMulticast = kMulticast == Operand::B && kRagged == Ragged::Rows;
  // Whether tiles of the last wave are cut in two to occupy SMs that would otherwise be idle.
  static constexpr bool kHalvesLastWave = HALVES_LAST_WAVE;
  static constexpr bool kDifferentiates = DIFFERENTIATES;
  static constexpr int kThreads = 128 * (1 + kConsumers + kDifferentiates);
  // A block of three warpgroups starts with 168 registers per thread, too few for the consumers of a full tile. The
  // producer therefore gives them registers with setmaxnreg. It keeps more if it has many addresses to hold.
  static constexpr bool kMovesRegisters = kConsumers == 2 && !kSplitsK;
  static constexpr int kProducerRegisters = kGathered == Operand::None && !kDecodes ? 40 : 56;
  // A block of four starts with 128, and its consumers make do with fewer, since they have no epilogue to speak of.
  static constexpr int kConsumerRegisters = kDifferentiates ? 184 : (3 * 168 - kProducerRegisters) / 2;
  static constexpr int kDifferentiatorRegisters = 4 * 128 - kProducerRegisters - 2 * kConsumerRegisters;
};

static_assert(Config::kWidth % 16 == 0 && Config::kWidth % Config::kWidthStep == 0);
static_assert(Config::kWidth % Config::kBoxRows == 0, "whole boxes must fit a stage");
static_assert(Config::kMajorB == Major::K || Config::kWidthStep % kPanelRows == 0, "an MN-major B comes in panels");
static_assert((Config::kRagged == Ragged::Depth) == (Config::kMajorB == Major::MN));
static_assert(Config::kGathered == Operand::None || Config::kGathered != Config::kMulticast, "only TMA can multicast");
static_assert(Config::kGathered != Operand::A || Config::kRagged == Ragged::Depth, "weights are not gathered");
static_assert(!Config::kBOnM ||
              (Config::kPromotion == Promotion::Scaled && Config::kPanels == 4 && Config::kWidth == 128));
static_assert(Config::kDecodes ? Config::kCluster == 1 && Config::kMajorA == Major::K && Config::kLinesB > 1
                               : Config::kLinesB == 1 && !Config::kSplitsK);
static_assert(!Config::kAddsLowRank || sizeof(Config::Element) == 2);
static_assert(sizeof(Shared<Config>) <= SHARED_BYTES);

template <class C, Operand Side, bool IsLeader>
CUTLASS_DEVICE void run_tma_loader(const GemmParams& p, Shared<C>& s) {
  // B's loader also copies the FP8 block scales. If B is gathered, its loader has no registers to spare, so A's does.
  // The scales of 4-bit weights always go with A.
  constexpr bool kCopiesScales = C::kHasScales && (Side == Operand::A) == (C::kDecodes || C::kGathered == Operand::B);
  if (kCopiesScales || cute::elect_one_sync()) run_loader<C, TmaLoad<C, Side>, IsLeader, kCopiesScales>(p, s);
}

template <class C>
CUTLASS_DEVICE void produce(const GemmParams& p, Shared<C>& s, int warp) {
  if (warp == 0) {
    run_scheduler(p, s);
  } else if (warp == 1) {
    run_tma_loader<C, C::kGathered == Operand::A ? Operand::B : Operand::A, true>(p, s);
  } else if constexpr (C::kGathered != Operand::None && C::kRagged == Ragged::Depth) {
    run_loader<C, GatherDepth<C, C::kGathered>, false, false>(p, s);
  } else if constexpr (C::kGathered != Operand::None) {
    run_loader<C, GatherRows<C>, false, false>(p, s);
  } else if (warp == 2) {
    run_tma_loader<C, Operand::B, false>(p, s);
  } else if (C::kRagged == Ragged::Rows && p.zeroed.data) {
    zero_rows_in_no_group<typename C::Output>(p);
  }
}

template <class C>
CUTLASS_DEVICE void consume(const GemmParams& p, Shared<C>& s, int consumer) {
  MainLoop<C> loop(s, consumer);
  TileStore<C> store(s, consumer);
  wait_for_previous_kernel();
  QueueState queue_state{0};
  for (WorkTile work; s.queue.template pop<true>(queue_state, work);) {
    const typename C::template Epilogue<C> epilogue{p, work, consumer};
    const LowRankStep<C> low_rank(p, work, consumer);
    Accumulators<C> acc;
    loop.run(p, work, acc);
    if (!C::kSplitsK || consumer == 0) low_rank.add(acc), epilogue.finish(acc, store);
    // ptxas must see the warp reconverge here. Otherwise it keeps the main loop's state out of uniform registers, and
    // every WGMMA waits for its matrix descriptors to be copied into them.
    __syncwarp();
  }
  store.finish();
}

// Initialises the mbarriers and prefetches the TMA descriptors. It reads no tensor, so it can precede the PDL wait.
template <class C>
CUTLASS_DEVICE void prologue(const GemmParams& p, Shared<C>& s) {
  // A stage is full after one arrival from each TMA loader and one from every thread that gathers or copies scales. It
  // is empty after one arrival from each consumer warp of the cluster.
  constexpr int kGatherWarps = C::kGathered == Operand::None ? 0 : kGatherThreads / 32,
                kTmaLoaders = kGatherWarps ? 1 : 2;
  constexpr int kConsumerWarps = 4 * C::kConsumers;
  s.stages.init(kTmaLoaders + 32 * (kGatherWarps + C::kHasScales), kConsumerWarps * C::kCluster);
  s.packed.init(kConsumerWarps);
  s.queue.ring.init(1, kTmaLoaders + kGatherWarps + kConsumerWarps + 4 * C::kDifferentiates);
  if (threadIdx.x == 0) s.claim_request.init(C::kCluster), s.mailbox_full.init(1);
  cutlass::arch::fence_barrier_init();
  if (threadIdx.x == 32) {
    const auto prefetch = [](const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); };
    if (C::kGathered != Operand::A) prefetch(p.a[0]);
    if (C::kGate == Gate::Split) prefetch(p.a[1]);
    if (C::kGathered != Operand::B) prefetch(p.b[0]);
    if (!p.preactivation.data) prefetch(p.out);
  }
  C::kCluster > 1 ? cute::cluster_sync() : __syncthreads();
}

// A block must not exit while the other block of its cluster can still arrive on its mbarriers.
template <class C>
CUTLASS_DEVICE void sync_before_exit() {
  __syncwarp();
  if (C::kCluster > 1) cute::cluster_sync();
}

template <class C>
CUTLASS_DEVICE void differentiate_tiles(const GemmParams& p, Shared<C>& s) {
  if constexpr (C::kDifferentiates) {
    if constexpr (C::kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<C::kDifferentiatorRegisters>();
    run_differentiator(p, s);
    sync_before_exit<C>();
  }
}

// __cluster_dims__ needs literal arguments, so the preprocessor chooses it. A variant without clusters omits it.
#if CLUSTERED
#define CLUSTER_DIMS __cluster_dims__(2, 1, 1)
#else
#define CLUSTER_DIMS
#endif

extern "C" __global__ void __launch_bounds__(Config::kThreads, 1) CLUSTER_DIMS
    hopper_gemm(const __grid_constant__ GemmParams p) {
  extern __shared__ __align__(1024) char memory[];
  auto& s = *reinterpret_cast<Shared<Config>*>(memory);
  prologue(p, s);
  // The shuffle tells the compiler that the index is the same across the warp.
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  if (warp < 4) {
    if constexpr (Config::kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    produce(p, s, warp);
    sync_before_exit<Config>();
  } else if (Config::kDifferentiates && warp / 4 > Config::kConsumers) {
    differentiate_tiles(p, s);
  } else {
    if constexpr (Config::kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    consume(p, s, warp / 4 - 1);
    sync_before_exit<Config>();
  }
}

}  // namespace moe_gemm
