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

template <class C, bool = C::kPromotion == Promotion::Scaled>
struct ScaleRing {};

// Block scales: in each step, one for every row of B, and one for every slice of A, which is a warp's 16 rows or a
// panel. A's come several steps at a time, as many as a warp copies with one instruction.
template <class C>
struct alignas(16) ScaleRing<C, true> {
  static constexpr int kSlicesPerPanel = C::kBOnM ? 1 : 4, kSlices = 4 * kSlicesPerPanel, kBatch = 32 / kSlices;
  float b[C::kStages][C::kWidth + (C::kBOnM ? 4 : 0)];
  float a[C::kStages * kBatch][kSlices];  // a batch has at least one step, so each stage may belong to another

  // On the M side, rows lie as a copy that starts on a 16-byte boundary leaves them. On the N side, the four that a
  // thread has in every 16 are next to each other.
  __device__ static int position(const Work& work, unsigned row) {
    return C::kBOnM ? (work.row & 3) + row : row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
  }

  // The line of `a` that lies `steps` further on.
  __device__ static unsigned after(unsigned line, unsigned steps) { return (line + steps) % (C::kStages * kBatch); }

  // Every tile starts a batch.
  __device__ static unsigned after_tile(unsigned line, int steps) {
    return after(line, div_up(steps, kBatch) * kBatch);
  }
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

// A warpgroup's part of a tile that has B on the M side: 64 rows of every panel. If the tile has no more rows than
// that, the warpgroups divide its panels, unless an activation needs whole rows.
template <class C>
struct Share {
  const bool by_panels;
  const int first_row, first_panel;

  __device__ Share(int consumer, bool by_panels)
      : by_panels(by_panels),
        first_row(by_panels ? 0 : consumer * kPanelRows),
        first_panel(by_panels ? consumer * C::kPanels / 2 : 0) {}

  __device__ Share(const Work& work, int consumer)
      : Share(consumer, C::kBOnM && !C::kActivates && work.rows <= kPanelRows) {}

  // The first of a thread's two rows among the 64. The other is eight further on.
  __device__ static int thread_row() { return threadIdx.x % 128 / 32 * 16 + lane_index() / 4; }
};

// In wgrad the steps end with the group, so the first one starts at or before the group's first row: at this offset.
template <class C>
__device__ int first_reduced_row(const Work& work) {
  return -(-work.reduced.rows & (C::kDepth - 1));
}

}  // namespace moe_gemm
