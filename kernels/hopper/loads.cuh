// The ways to bring an operand into a stage. Each is built per tile, and issue() starts one step's copies.
//
// A K-major operand has a 128-byte line per row. An MN-major one has panels of 64 rows, with a line per k.
#pragma once

#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "hopper/pipeline.cuh"

namespace moe_gemm {

constexpr int kGatherThreads = 64;

// One thread copies boxes by TMA. The blocks of a cluster take turns with the boxes of a multicast operand.
template <class C, Operand Side>
class TmaLoad {
  static constexpr bool kIsA = Side == Operand::A, kMulticast = C::kMulticast == Side;
  static constexpr Major kMajor = kIsA ? C::kMajorA : C::kMajorB;
  static constexpr int kBoxRows = kIsA || kMajor == Major::MN ? kPanelRows : C::kBoxRows;
  static constexpr bool kSplitGate = kIsA && C::kGate == Gate::Split;
  const GemmParams& p;
  const Work& work;

 public:
  static constexpr Operand kSide = Side;
  static constexpr bool kByWarps = false;

  __device__ TmaLoad(const GemmParams& p, const Work& work) : p(p), work(work) {}

  __device__ void issue(char* stage, Barrier& full, int step) const {
    const int boxes = kIsA ? C::kPanels : div_up(work.rows, kBoxRows);
    full.arrive_and_expect_tx(boxes * kBoxRows * kLineBytes);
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
    const uint64_t hint = kIsA ? p.a_cache_hint : p.b_cache_hint;
#pragma unroll 1
    for (int box = kMulticast ? cluster_rank<C>() : 0; box < boxes; box += kMulticast ? 2 : 1) {
      const TensorMap* map = (kIsA ? p.a : p.b) + (kSplitGate ? box % 2 : part);
      const int row = (kIsA ? work.col : work.row) + (kSplitGate ? box / 2 : box) * kBoxRows;
      const int x = kMajor == Major::K ? k : row, y = kMajor == Major::K ? row : k;
      char* target = stage + box * kBoxRows * kLineBytes;
      if constexpr (kMulticast) {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(map, barrier, 0b11, hint, target, x, y, outer);
      } else {
        cute::SM90_TMA_LOAD_3D::copy(map, barrier, hint, target, x, y, outer);
      }
    }
  }
};

// TMA cannot gather, so two warps copy 16 bytes per thread: eight threads a line, eight lines at a time.
struct GatherLane {
  int line = threadIdx.x % kGatherThreads / 8, chunk = threadIdx.x % 8;

  // Fills this thread's chunk of the line `8 * octet + line`, with zeros unless `valid`.
  __device__ void copy(char* lines, int octet, const char* source, bool valid) const {
    char* target = lines + (8 * octet + line) * kLineBytes + (chunk ^ line) * 16;
    cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(*reinterpret_cast<const uint4*>(source),
                                                       *reinterpret_cast<uint4*>(target), valid);
  }

  __device__ static void arrive_when_done(Barrier& full) {
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&full));
  }
};

// Gathers the tokens of a tile. Lines past its rows keep old data, which reaches only results that are dropped.
template <class C>
class GatherRows : GatherLane {
  const GemmParams& p;
  const int rows;
  uint32_t index[C::kWidth / 8];

 public:
  static constexpr Operand kSide = Operand::B;
  static constexpr bool kByWarps = true;

  __device__ GatherRows(const GemmParams& p, const Work& work) : p(p), rows(work.rows - line) {
#pragma unroll
    for (int i = 0; i < C::kWidth / 8; ++i) index[i] = 8 * i < rows ? p.gather_index[work.row + line + 8 * i] : 0;
  }

  __device__ void issue(char* stage, Barrier& full, int step) const {
    constexpr int kChunkItems = 16 / sizeof(typename C::Element);
    const int k = step * C::kDepth + chunk * kChunkItems;
    const bool valid = k < p.depth;
    const char* column = reinterpret_cast<const char*>(p.gathered.at<typename C::Element>(0, valid ? k : 0));
#pragma unroll
    for (int i = 0; i < C::kWidth / 8; ++i)
      if (8 * i < rows) copy(stage, i, column + uint64_t(index[i]) * uint32_t(p.gathered.row_bytes), valid);
    arrive_when_done(full);
  }
};

// Gathers the rows that wgrad sums over. They change with every step, so their indices are read one step ahead.
template <class C, Operand Side>
class GatherDepth : GatherLane {
  static constexpr int kPanels = Side == Operand::A ? C::kPanels : C::kWidth / kPanelRows;
  const GemmParams& p;
  const Work& work;
  int next[2];  // of the lines `lane` and `32 + lane`; negative before the group's first row

  __device__ void read_indices(int step) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = first_reduced_row<C>(work) + step * C::kDepth + 32 * i + lane_index();
      next[i] = row >= 0 && row < work.reduced.rows ? p.gather_index[work.reduced.start + row] : -1;
    }
  }

 public:
  static constexpr Operand kSide = Side;
  static constexpr bool kByWarps = true;

  __device__ GatherDepth(const GemmParams& p, const Work& work) : p(p), work(work) { read_indices(0); }

  __device__ void issue(char* stage, Barrier& full, int step) {
    const int held[2] = {next[0], next[1]};
    read_indices(step + 1);
    const int col = (Side == Operand::A ? work.col : work.row) + chunk * 8;
    const int cols = Side == Operand::A ? p.cols : work.row + work.rows;
    const char* column = reinterpret_cast<const char*>(p.gathered.at<typename C::Element>(0, col));
#pragma unroll
    for (int i = 0; i < C::kDepth / 8; ++i) {
      const int index = __shfl_sync(kWholeWarp, held[i / 4], i % 4 * 8 + line);
      const char* source = column + uint64_t(uint32_t(max(index, 0))) * uint32_t(p.gathered.row_bytes);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        if (col + panel * kPanelRows < cols)
          copy(stage + panel * kPanelBytes, i, source + panel * kLineBytes, index >= 0);
    }
    arrive_when_done(full);
  }
};

// A loader's whole life. The block's first loader also tells the scheduler when to claim the next tile, which is as
// late as hides the claim's latency.
template <class C, class Load, bool IsFirst>
CUTLASS_DEVICE void run_loader(const GemmParams& p, Shared<C>& s) {
  // Weights do not come from the previous kernel, so with an old plan they can stream in while it finishes.
  if (!(Load::kSide == Operand::A && C::kRagged == Ragged::Rows && p.plan_is_old)) wait_for_previous_kernel();
  if (IsFirst && !p.release_late) release_next_kernel();
  Cursor<C::kStages> stage{1};
  WorkCursor cursor{0};
  for (Work work; s.queue.template pop<Load::kByWarps>(cursor, work);) {
    const int steps = step_count<C>(p, work), request_step = max(steps - p.lead, 0);
    const auto request = [&] { C::kCluster > 1 ? s.request.arrive(0, true) : s.request.arrive(); };
    if (IsFirst && steps == 0) request();
    Load load(p, work);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++stage) {
      if (IsFirst && step == request_step) request();
      s.stages.empty[stage.index].wait(stage.phase);
      load.issue(Load::kSide == Operand::A ? s.a[stage.index] : s.b[stage.index], s.stages.full[stage.index], step);
    }
  }
  if (IsFirst && p.release_late) release_next_kernel();
  if (Load::kByWarps) asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace moe_gemm
