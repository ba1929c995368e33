// The Hopper kernel's shared memory, and the mbarriers through which its warps hand that memory to one another. It has
// circular buffers: the stages and any scales, which go from the loaders to the consumers, and the queue of tiles,
// which goes from the scheduler to both. The helpers at the end say where a panel or a consumer lies within a tile.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "formats/four_bit.cuh"
#include "hopper/params.cuh"

namespace moe_gemm {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

// CUTLASS's barrier instructions do not stop the compiler from moving plain loads and stores across them.
__device__ inline void compiler_fence() { asm volatile("" ::: "memory"); }

// A position in a circular buffer, with the mbarrier phase to wait for there. A producer starts in phase 1, so that it
// finds every entry empty on its first lap.
template <int Entries>
struct PipelineState {
  uint32_t phase;
  int index = 0;

  __device__ void operator++() {
    if (++index == Entries) index = 0, phase ^= 1;
  }

  __device__ void advance_if(bool condition) {
    index += condition;
    if (index == Entries) index = 0, phase ^= 1;
  }
};

// The mbarriers of a circular buffer. A producer waits on `empty` and arrives on `full`, and a consumer does the
// reverse.
template <int Entries>
struct BarrierRing {
  Barrier full[Entries], empty[Entries];

  __device__ void init(int producers, int consumers) {
    for (int i = threadIdx.x; i < Entries; i += blockDim.x) full[i].init(producers), empty[i].init(consumers);
  }
};

// A PipelineState for the queue of tiles. It is packed into one register because a consumer keeps it throughout its
// main loop.
struct QueueState {
  static constexpr int kEntries = 4;
  uint32_t count;

  __device__ explicit QueueState(uint32_t phase) : count(phase * kEntries) {}
  __device__ int index() const { return count % kEntries; }
  __device__ uint32_t phase() const { return count / kEntries % 2; }
  __device__ void operator++() { ++count; }
};

// Hands tiles from the scheduler warp to every other warp of the block.
struct WorkQueue {
  static constexpr int kEntries = QueueState::kEntries;
  WorkTile entries[kEntries];
  BarrierRing<kEntries> ring;

  // Only one thread of the scheduler warp calls this.
  __device__ void push(QueueState& queue_state, const WorkTile& work) {
    ring.empty[queue_state.index()].wait(queue_state.phase());
    compiler_fence();
    entries[queue_state.index()] = work;
    compiler_fence();
    ring.full[queue_state.index()].arrive();
    ++queue_state;
  }

  // Takes the next tile, and returns false if none is left. Either the whole warp calls it or its only working thread
  // does, and the warp arrives once in both cases.
  template <bool WholeWarp>
  __device__ bool pop(QueueState& queue_state, WorkTile& work) {
    ring.full[queue_state.index()].wait(queue_state.phase());
    compiler_fence();
    work = entries[queue_state.index()];
    compiler_fence();
    if (WholeWarp) __syncwarp();
    if (!WholeWarp || lane_index() == 0) ring.empty[queue_state.index()].arrive();
    ++queue_state;
    return work.group >= 0;
  }
};

template <class C, bool = C::kPromotion == Promotion::Scaled>
struct ScaleRing {};

// The FP8 block scales in shared memory. Each step has one for every row of B, and one for every strip of A. A strip is
// a warp's 16 rows with swap-AB, and a whole panel with B on the M side. A's scales are copied in batches of kBatch
// steps, which is as many as a warp can copy with one instruction.
template <class C>
struct alignas(16) ScaleRing<C, true> {
  static constexpr int kStripsPerPanel = C::kBOnM ? 1 : 4, kStrips = 4 * kStripsPerPanel, kBatch = 32 / kStrips;
  float b[C::kStages][C::kWidth + (C::kBOnM ? 4 : 0)];
  // A tile's last batch may have only one step, so in the worst case every stage in flight needs a batch of its own.
  float a[C::kStages * kBatch][kStrips];

  // Returns the index in `b` of a row's scale. With B on the M side, the rows are in order, but offset as a bulk copy
  // from a 16-byte boundary leaves them. With swap-AB, the four rows that a thread needs out of every 16 are adjacent,
  // so that one float4 load reads them.
  __device__ static int position(const WorkTile& work, unsigned row) {
    return C::kBOnM ? (work.row & 3) + row : row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
  }

  // Returns the entry of `a` that lies `steps` steps after `entry`.
  __device__ static unsigned after(unsigned entry, unsigned steps) { return (entry + steps) % (C::kStages * kBatch); }

  // Returns the next tile's first entry of `a`. Every tile starts a new batch.
  __device__ static unsigned after_tile(unsigned entry, int steps) {
    return after(entry, div_up(steps, kBatch) * kBatch);
  }
};

// The shared memory that holds 16 bytes of one row's scales or zero points, for 4-bit weights. cp.async copies aligned
// vectors, so if rows are not aligned, the bytes start part of the way into one vector, and go on into a second.
template <class C, int ItemBytes>
struct ScaleWindow {
  using Item = cute::conditional_t<ItemBytes == 1, uint8_t, uint16_t>;
  static constexpr int kGroup = C::Stored::kGroup, kStepBytes = kGroup ? C::kDepth / kGroup * ItemBytes : 0;
  static constexpr int kBytes = C::kScalesStraddle ? 32 : 16;

  // Where the window with a step's items starts in the stored row, and where they start in that window.
  __device__ static int start(int step) { return step * kStepBytes & -16; }
  __device__ static int within(int step) { return step * kStepBytes & 15; }
  __device__ static int offset(unsigned k) { return kGroup ? k / kGroup * ItemBytes : 0; }  // for a k of the step
  __device__ static int shift(const char* row) { return C::kScalesStraddle ? reinterpret_cast<uint64_t>(row) % 16 : 0; }
};

template <class C, bool = C::kDecodes>
struct PackedScaleRing {
  __device__ void init(int) {}
};

// A buffer has a window for each row of each panel, in the order of the WGMMA's rows, and serves a batch of steps. It
// is full when its first step's stage is.
template <class C>
struct alignas(16) PackedScaleRing<C, true> {
  using Scales = ScaleWindow<C, sizeof(typename C::Stored::Scale)>;
  using Zeros = ScaleWindow<C, 1>;
  static constexpr int kBatch = 16 / (Scales::kStepBytes ? Scales::kStepBytes : 1);
  static constexpr int kFieldBytes = C::kPanels * kPanelRows * Scales::kBytes;
  char bytes[C::kScaleBuffers][1 + C::Stored::kHasZeros][kFieldBytes];
  Barrier empty[C::kScaleBuffers];

  __device__ void init(int consumers) {
    if (threadIdx.x < C::kScaleBuffers) empty[threadIdx.x].init(consumers);
  }

  __device__ static bool starts_batch(int step) { return (step & (kBatch - 1)) == 0; }
};

template <class C>
struct Shared {
  alignas(1024) char a[C::kStages][C::kPanels * kPanelRows * C::kRowBytesA];
  alignas(1024) char b[C::kStages][C::kLinesB * C::kWidth * kLineBytes];
  alignas(1024) char staging[C::kConsumers][C::kStoreBuffers][C::kStoreLines * kLineBytes];
  ScaleRing<C> scales;
  PackedScaleRing<C> packed;
  BarrierRing<C::kStages> stages;
  WorkQueue queue;
  // Completes in a cluster's first block once every block of the cluster is near the end of its tile's loads.
  Barrier claim_request;
  // Completes in the second block once the first has written the next tile's index to `mailbox`.
  Barrier mailbox_full;
  int mailbox;
};

template <class C>
__device__ int cluster_rank() {
  return blockIdx.x % C::kCluster;
}

// Returns 1 if a panel of A holds the up rows of a split gate, and otherwise 0. With swap-AB, gate and up panels
// alternate. With B on the M side they come in pairs, because an atom's 128 rows must be adjacent in shared memory.
template <class C>
__device__ int panel_part(int panel) {
  return C::kGate != Gate::Split ? 0 : C::kBOnM ? panel / 2 % 2 : panel % 2;
}

// Returns a panel's first output column. With a split gate, the gate and the up columns each count from zero.
template <class C>
__device__ int panel_column(const WorkTile& work, int panel) {
  return work.col + (C::kGate != Gate::Split ? panel : C::kBOnM ? panel % 2 : panel / 2) * kPanelRows;
}

// The consumers divide a tile's panels between them, or with split-K, the runs of each step.
template <class C>
__device__ int first_panel(int consumer) {
  return C::kSplitsK ? 0 : consumer * C::kAtoms;
}

template <class C>
__device__ int first_run(int consumer) {
  return C::kSplitsK ? consumer * C::kLinesB / 2 : 0;
}

template <class C>
__device__ int atom_column(const WorkTile& work, int consumer, int atom) {
  return panel_column<C>(work, first_panel<C>(consumer) + atom);
}

// Returns the row of a panel that a row of the WGMMA multiplies. The activations of a 4-bit layer are the next GEMM's
// tokens, which must be permuted. A thread can decode any row, so taking the rows in that order does it at no cost,
// provided that nothing else reads them.
template <class C>
__device__ int row_of_panel(int mma_row) {
  return C::kPermutes ? permuted_source(mma_row) : mma_row;
}

// A consumer's part of a tile that has B on the M side. Normally that is 64 of the rows, and all the panels. If the
// tile has at most 64 rows, the consumers split its panels instead, unless the epilogue has an activation, which needs
// all of a row's columns in one consumer.
template <class C>
struct ConsumerSubtile {
  const bool splits_panels;
  const int first_row, first_panel;

  __device__ ConsumerSubtile(int consumer, bool splits_panels)
      : splits_panels(splits_panels),
        first_row(splits_panels ? 0 : consumer * kPanelRows),
        first_panel(splits_panels ? consumer * C::kPanels / 2 : 0) {}

  __device__ ConsumerSubtile(const WorkTile& work, int consumer)
      : ConsumerSubtile(consumer, C::kBOnM && !C::kActivates && work.rows <= kPanelRows) {}

  // The first of a thread's two rows among the 64. The other is eight further on.
  __device__ static int thread_row() { return threadIdx.x % 128 / 32 * 16 + lane_index() / 4; }
};

// In wgrad the last step ends exactly at the group's last row, so the first step may begin before its first row. This
// returns that offset, which is zero or negative.
template <class C>
__device__ int first_reduced_row(const WorkTile& work) {
  return -(-work.reduced.rows & (C::kDepth - 1));
}

}  // namespace moe_gemm
