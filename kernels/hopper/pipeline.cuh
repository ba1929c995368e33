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

// Hands tiles from the scheduler warp to every other warp of the block.
struct WorkQueue {
  static constexpr int kSlots = 4;
  Work slots[kSlots];
  Ring<kSlots> ring;

  // One thread calls this.
  __device__ void push(Cursor<kSlots>& cursor, const Work& work) {
    ring.empty[cursor.index].wait(cursor.phase);
    compiler_fence();
    slots[cursor.index] = work;
    compiler_fence();
    ring.full[cursor.index].arrive();
    ++cursor;
  }

  // A whole warp calls this, or else just its one working thread.
  template <bool WholeWarp>
  __device__ bool pop(Cursor<kSlots>& cursor, Work& work) {
    ring.full[cursor.index].wait(cursor.phase);
    compiler_fence();
    work = slots[cursor.index];
    compiler_fence();
    if (WholeWarp) __syncwarp();
    if (!WholeWarp || lane_index() == 0) ring.empty[cursor.index].arrive();
    ++cursor;
    return work.group >= 0;
  }
};

using WorkCursor = Cursor<WorkQueue::kSlots>;

// One step's block scales: one for each row of B, and one for each warp's 16 rows of A.
template <int Width>
struct alignas(16) ScaleSlot {
  float b[Width], a[16];

  // Puts the four rows that a thread has in every 16 next to each other.
  __device__ static int position(int row) { return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2; }
};

// Scales arrive this many steps at a time, so their ring is that much longer than the stages'.
constexpr int kScaleBatch = 4;

template <class C, bool = C::kPromotion == Promotion::Scaled>
struct ScaleRing {};

template <class C>
struct ScaleRing<C, true> {
  ScaleSlot<C::kWidth> slots[C::kStages + kScaleBatch];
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

// The first column of an atom, counted within its part if gate and up are split.
template <class C>
__device__ int atom_column(const Work& work, int consumer, int atom) {
  return work.col + (C::kGate == Gate::Split ? consumer : consumer * C::kAtoms + atom) * kPanelRows;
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
