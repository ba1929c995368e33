// The ways to bring an operand into a stage. Each is built per tile, and issue() starts one step's copies.
//
// A K-major operand has a 128-byte line per row. An MN-major one has panels of 64 rows, with a line per k.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "hopper/pipeline.cuh"
#include "hopper/scale_load.cuh"

namespace moe_gemm {

constexpr int kGatherThreads = 64, kGatherLines = kGatherThreads / 8;

// One thread copies boxes by TMA. The blocks of a cluster take turns with the boxes of a multicast operand.
template <class C, Operand Side>
class TmaLoad {
  static constexpr bool kIsA = Side == Operand::A;
  static constexpr Major kMajor = kIsA ? C::kMajorA : C::kMajorB;
  static constexpr int kBoxRows = kIsA || kMajor == Major::MN ? kPanelRows : C::kBoxRows;
  static constexpr bool kSplitGate = kIsA && C::kGate == Gate::Split;
  const GemmParams& p;
  const Work& work;

 public:
  static constexpr Operand kSide = Side;
  static constexpr bool kGathers = false;

  __device__ TmaLoad(const GemmParams& p, const Work& work) : p(p), work(work) {}

  __device__ void prepare(int) const {}

  __device__ void issue(char* stage, Barrier& full, int step, int scale_bytes) const {
    const int boxes = kIsA ? C::kPanels : div_up(work.rows, kBoxRows);
    full.arrive_and_expect_tx(boxes * kBoxRows * kLineBytes + scale_bytes);
    int part = 0, k = step * C::kDepth, outer = kIsA ? work.group : 0;
    if constexpr (C::kRagged == Ragged::Depth) {
      // The map's last two axes both step by one row. The outer one selects the group's first row, so earlier rows
      // have a negative k, are out of bounds and load as zeros: another group's NaN never enters the sum.
      k += first_reduced_row<C>(work);
      outer = work.reduced.start;
    } else if (step >= p.part_steps) {
      part = 1;
      k -= p.part_steps * C::kDepth;
    }
    auto* barrier = reinterpret_cast<uint64_t*>(&full);
    using Hint = cute::TMA::CacheHintSm90;
    const uint64_t hint = uint64_t(kIsA && p.evicts_a ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
    const bool multicast = (C::kSwitchesMulticast ? work.multicast : C::kMulticast) == Side;
#pragma unroll 1
    for (int box = multicast ? cluster_rank<C>() : 0; box < boxes; box += multicast ? 2 : 1) {
      const TensorMap* map = (kIsA ? p.a : p.b) + (kSplitGate ? panel_part<C>(box) : part);
      const int row = kIsA ? panel_column<C>(work, box) : work.row + box * kBoxRows;
      const int x = kMajor == Major::K ? k : row, y = kMajor == Major::K ? row : k;
      char* target = stage + box * kBoxRows * kLineBytes;
      if (multicast) {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(map, barrier, 0b11, hint, target, x, y, outer);
      } else {
        cute::SM90_TMA_LOAD_3D::copy(map, barrier, hint, target, x, y, outer);
      }
    }
  }
};

// TMA cannot gather, so threads copy 16 bytes each: eight threads a line, and kGatherLines lines a pass.
//
// Copies queue behind the MMAs' traffic in shared memory, and hold their address registers meanwhile. So each pass has
// a register of its own, which prepare() fills before the stage is free.
template <int Passes>
struct Gather {
  static constexpr bool kGathers = true;
  const int line = threadIdx.x % kGatherThreads / 8, chunk = threadIdx.x % 8;
  const char* sources[Passes];

  __device__ void set_source(int pass, const char* source) {
    sources[pass] = source;
    asm volatile("" : "+l"(sources[pass]));
  }

  __device__ uint32_t first_target(char* stage) const {
    return cute::cast_smem_ptr_to_uint(stage) + line * kLineBytes + (chunk ^ line % 8) * 16;
  }

  // Writes zeros, and reads nothing, unless `valid`.
  __device__ void copy(uint32_t first, int pass, int panel, bool valid) const {
    const uint32_t target = first + panel * kPanelBytes + pass * kGatherLines * kLineBytes;
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(target),
                 "l"(sources[pass] + panel * kLineBytes), "r"(valid ? 16 : 0));
  }
};

// Gathers the tokens of a tile. Lines past its rows keep old data, which reaches only results that are dropped.
template <class C>
class GatherRows : public Gather<C::kWidth / kGatherLines> {
  static constexpr int kPasses = C::kWidth / kGatherLines, kChunkItems = 16 / sizeof(typename C::Element);
  const int rows, depth;  // what lies at or after this thread's first line and chunk

 public:
  static constexpr Operand kSide = Operand::B;

  __device__ GatherRows(const GemmParams& p, const Work& work)
      : rows(work.rows - this->line), depth(p.depth - this->chunk * kChunkItems) {
    int index[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i)
      index[i] = kGatherLines * i < rows ? p.gather_index[work.row + this->line + kGatherLines * i] : 0;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) this->sources[i] = p.gathered.at<char>(index[i], this->chunk * 16 - kLineBytes);
  }

  __device__ void prepare(int) {
#pragma unroll
    for (int i = 0; i < kPasses; ++i) this->set_source(i, this->sources[i] + kLineBytes);
  }

  __device__ void issue(char* stage, Barrier&, int step, int) const {
    const uint32_t target = this->first_target(stage);
#pragma unroll
    for (int i = 0; i < kPasses; ++i)
      if (kGatherLines * i < rows) this->copy(target, i, 0, step * C::kDepth < depth);
  }
};

// Gathers the rows that wgrad sums over, which change with every step. A load of their indices returns only after the
// copies issued before it, so they are read several steps ahead.
template <class C, Operand Side>
class GatherDepth : public Gather<C::kDepth / kGatherLines> {
  static constexpr int kPasses = C::kDepth / kGatherLines, kAhead = 4;
  static constexpr int kPanels = Side == Operand::A ? C::kPanels : C::kWidth / kPanelRows;
  const GemmParams& p;
  const Work& work;
  const int col, cols;                  // this thread's first column, and the end of the operand's
  int held[kAhead] = {}, next[kAhead];  // by step; lane l has the warp's line l % 4 of pass l / 4

  __device__ void read_indices(int first_step) {
    const int line = lane_index() / 4 * kGatherLines + this->line / 4 * 4 + lane_index() % 4;
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int row = first_reduced_row<C>(work) + (first_step + i) * C::kDepth + line;
      next[i] = unsigned(row) < work.reduced.rows ? p.gather_index[work.reduced.start + row] : 0;
    }
  }

 public:
  static constexpr Operand kSide = Side;

  __device__ GatherDepth(const GemmParams& p, const Work& work)
      : p(p),
        work(work),
        col((Side == Operand::A ? work.col : work.row) + this->chunk * 8),
        cols(Side == Operand::A ? p.cols : work.row + work.rows) {
    read_indices(0);
  }

  __device__ void prepare(int step) {
    if (step % kAhead == 0) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) held[i] = next[i];
      read_indices(step + kAhead);
    }
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int index = __shfl_sync(kWholeWarp, held[0], 4 * i + this->line % 4);
      this->set_source(i, reinterpret_cast<const char*>(p.gathered.at<typename C::Element>(index, col)));
    }
#pragma unroll
    for (int i = 1; i < kAhead; ++i) held[i - 1] = held[i];
  }

  __device__ void issue(char* stage, Barrier&, int step, int) const {
    const uint32_t target = this->first_target(stage);
    const int row = first_reduced_row<C>(work) + step * C::kDepth + this->line;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        if (col + panel * kPanelRows < cols) this->copy(target, i, panel, row + i * kGatherLines >= 0);
    }
  }
};

constexpr int kClaimLead = 4;  // steps

// A loader's whole life. Whole warps call it if they gather or copy scales, and otherwise one thread. The block's first
// loader also tells the scheduler when to claim the next tile, which is as late as hides the claim's latency.
template <class C, class Load, bool IsFirst, bool CopiesScales>
CUTLASS_DEVICE void run_loader(const GemmParams& p, Shared<C>& s) {
  constexpr bool kByWarps = Load::kGathers || CopiesScales;
  const auto is_issuer = [] { return !CopiesScales || cute::elect_one_sync(); };
  // Weights do not come from the previous kernel, so with an old plan they can stream in while it finishes.
  constexpr bool kOnlyWeights = Load::kSide == Operand::A && C::kRagged == Ragged::Rows && !CopiesScales;
  if (!(kOnlyWeights && p.plan_is_old)) wait_for_previous_kernel();
  if (IsFirst) release_next_kernel();
  Cursor<C::kStages> stage{1};
  WorkCursor cursor{0};
  ScaleLoad<C, CopiesScales> scales;
  for (Work work; s.queue.template pop<kByWarps>(cursor, work);) {
    const int steps = work.steps, request_step = max(steps - kClaimLead, 0);
    const auto request = [&] {
      if (is_issuer()) C::kCluster > 1 ? s.request.arrive(0, true) : s.request.arrive();
    };
    if (IsFirst && steps == 0) request();
    scales.start(p, work);
    Load load(p, work);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++stage) {
      if (IsFirst && step == request_step) request();
      load.prepare(step);
      s.stages.empty[stage.index].wait(stage.phase);
      Barrier& full = s.stages.full[stage.index];
      char* target = Load::kSide == Operand::A ? s.a[stage.index] : s.b[stage.index];
      if (is_issuer()) load.issue(target, full, step, scales.bulk_bytes());
      scales.issue(s, stage.index, step);
      if (kByWarps) cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&full));
    }
  }
  if (kByWarps) asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace moe_gemm
