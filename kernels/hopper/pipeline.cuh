// Shared memory, and the barriers through which the warps of a block hand it to one another.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "hopper/params.cuh"

namespace moe_gemm {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

// CUTLASS's barrier instructions do not stop the compiler from moving plain loads and stores across them.
__device__ inline void compiler_fence() { asm volatile("" ::: "memory"); }

// A position in a ring of slots. A producer starts in phase 1, so that it finds every slot free.
template <int Slots>
struct Cursor {
  uint32_t phase;
  int index = 0;

  __device__ void operator++() {
    if (++index == Slots) index = 0, phase ^= 1;
  }
};

template <int Slots>
struct Ring {
  Barrier full[Slots], empty[Slots];

  __device__ void init(int producers, int consumers) {
    for (int i = threadIdx.x; i < Slots; i += blockDim.x) full[i].init(producers), empty[i].init(consumers);
  }
};

// A Cursor for four slots in one register, which a consumer keeps through its main loop.
struct WorkCursor {
  static constexpr int kSlots = 4;
  uint32_t count;

  __device__ explicit WorkCursor(uint32_t phase) : count(phase * kSlots) {}
  __device__ int index() const { return count % kSlots; }
  __device__ uint32_t phase() const { return count / kSlots % 2; }
  __device__ void operator++() { ++count; }
};

// Hands tiles from the scheduler warp to every other warp of the block.
struct WorkQueue {
  static constexpr int kSlots = WorkCursor::kSlots;
  Work slots[kSlots];
  Ring<kSlots> ring;

  // One thread calls this.
  __device__ void push(WorkCursor& cursor, const Work& work) {
    ring.empty[cursor.index()].wait(cursor.phase());
    compiler_fence();
    slots[cursor.index()] = work;
    compiler_fence();
    ring.full[cursor.index()].arrive();
    ++cursor;
  }

  // A whole warp calls this, or else just its one working thread.
  template <bool WholeWarp>
  __device__ bool pop(WorkCursor& cursor, Work& work) {
    ring.full[cursor.index()].wait(cursor.phase());
    compiler_fence();
    work = slots[cursor.index()];
    compiler_fence();
    if (WholeWarp) __syncwarp();
    if (!WholeWarp || lane_index() == 0) ring.empty[cursor.index()].arrive();
    ++cursor;
    return work.group >= 0;
  }
};

// One step's block scales: one for each row of B, and one for each slice of A, which is a warp's 16 rows or a panel.
template <class C>
struct alignas(16) ScaleSlot {
  static constexpr int kSlicesPerPanel = C::kBOnM ? 1 : 4;
  float b[C::kWidth], a[4 * kSlicesPerPanel];

  // Puts the four rows that a thread has in every 16 next to each other.
  __device__ static int position(unsigned row) { return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2; }
};

// A warp releases a stage before it has used that step's scales, so their ring is one longer.
template <class C>
using ScaleCursor = Cursor<C::kStages + 1>;

template <class C, bool = C::kPromotion == Promotion::Scaled>
struct ScaleRing {};

template <class C>
struct ScaleRing<C, true> {
  ScaleSlot<C> slots[C::kStages + 1];
};

template <class C>
struct Shared {
  alignas(1024) char a[C::kStages][C::kPanels * kPanelBytes];
  alignas(1024) char b[C::kStages][C::kWidth * kLineBytes];
  alignas(1024) char staging[C::kConsumers][C::kStoreBuffers][C::kStoreLines * kLineBytes];
  ScaleRing<C> scales;
  Ring<C::kStages> stages;
  WorkQueue queue;
  Barrier request;  // in a cluster's first block: every block is near the end of its tile
  Barrier mail;     // in the second: `mailbox` holds the next tile's index
  int mailbox;
};

template <class C>
__device__ int cluster_rank() {
  return blockIdx.x % C::kCluster;
}

// If gate and up are split, whether a panel of A holds up rows. An atom's rows must be adjacent in shared memory.
template <class C>
__device__ int panel_part(int panel) {
  return C::kGate != Gate::Split ? 0 : C::kBOnM ? panel / 2 % 2 : panel % 2;
}

// A panel's first column, counted within its part.
template <class C>
__device__ int panel_column(const Work& work, int panel) {
  return work.col + (C::kGate != Gate::Split ? panel : C::kBOnM ? panel % 2 : panel / 2) * kPanelRows;
}

template <class C>
__device__ int atom_column(const Work& work, int consumer, int atom) {
  return panel_column<C>(work, consumer * C::kAtoms + atom);
}

// With B on the M side, the first of a thread's two rows of the tile. The other is eight further on.
__device__ inline int row_on_m(int consumer) {
  return consumer * kPanelRows + threadIdx.x % 128 / 32 * 16 + lane_index() / 4;
}

template <class C>
__device__ int step_count(const GemmParams& p, const Work& work) {
  return C::kRagged == Ragged::Depth ? div_up(work.reduced.rows, C::kDepth) : p.steps;
}

// In wgrad the steps end with the group, so the first one starts at or before the group's first row: at this offset.
template <class C>
__device__ int first_reduced_row(const Work& work) {
  return -(-work.reduced.rows & (C::kDepth - 1));
}

}  // namespace moe_gemm
