// Fills the stages with cp.async. Every thread of the block copies the same 16-byte vectors of each step: one from
// each of several passes over an operand's rows. Whatever lies past the end of k becomes zero. Rows past the
// end of an operand keep stale data, which affects only results that are never stored.
#pragma once

#include "fp8.cuh"
#include "mma/stages.cuh"
#include "mma_sync.cuh"
#include "scale_copy.cuh"
// The headers above come first: cutlass.h defines what these need under NVRTC.
#include <cute/arch/copy_sm80.hpp>

namespace moe_gemm {

// A thread's share of an array of `Rows` rows.
template <class C, class Layout, int Rows>
struct Share {
  static constexpr int kVectors = Layout::kRowBytes / 16, kPassRows = C::kThreads / kVectors,
                       kPasses = Rows / kPassRows;
  static_assert(kPassRows * kVectors == C::kThreads && kPasses * kPassRows == Rows);

  __device__ static int row() { return threadIdx.x / kVectors; }
  __device__ static int vector() { return threadIdx.x % kVectors; }

  // Does nothing if `row` is negative, and writes zeros unless the source `exists`.
  __device__ static void copy(char* array, int pass, const char* source, bool exists, int row = 0) {
    asm volatile(
        "{ .reg .pred absent, needed; setp.eq.u32 absent, %2, 0; setp.ge.s32 needed, %3, 0;\n"
        "@needed cp.async.cg.shared.global.L2::256B [%0], [%1], 16, absent; }" ::"r"(
            cute::cast_smem_ptr_to_uint(target(array, pass))),
        "l"(source), "r"(int(exists)), "r"(row));
  }

  __device__ static char* target(char* array, int pass) {
    return Layout::after(array, Layout::offset(row(), 16 * vector()), pass * kPassRows, 0);
  }
};

// Returns the gate's part of A or the up projection's.
template <class C>
__device__ const WeightPart& part_of_row(const MmaParams& p, int row_of_a) {
  return p.a[C::kGated ? row_of_a % 2 : 0];
}

// Weights that are contiguous along k.
template <class C>
class WeightLoad {
  using Own = Share<C, typename Stages<C>::A, C::kRowsOfA>;
  static constexpr int kParts = Position<C>::kParts, kPassCols = Own::kPassRows / kParts;
  const char* source;
  int64_t pass_bytes;
  int cols_left;

 public:
  __device__ void start(const MmaParams& p, const MmaTile& tile, int part_of_k) {
    const WeightPart& part = C::kGated ? part_of_row<C>(p, Own::row()) : p.a[part_of_k];
    const int col = tile.col + Own::row() / kParts;
    source = part.values + tile.group * part.group_bytes + col * part.row_bytes + 16 * Own::vector();
    pass_bytes = kPassCols * part.row_bytes;
    cols_left = p.cols - col;
  }

  __device__ void issue(const MmaParams& p, char* array, int k) {
    const bool exists = 128 / C::kBits * Own::vector() < p.depth - k;
#pragma unroll
    for (int pass = 0; pass < Own::kPasses; ++pass)
      Own::copy(array, pass, source + pass * pass_bytes, exists, pass * kPassCols < cols_left ? 0 : -1);
    source += 16 * Own::kVectors;
  }
};

// Weights that are contiguous along their rows' axis. A warp's 128 bytes hold a split gate's two parts side by side.
template <class C>
class TransposedWeightLoad {
  using Own = Share<C, typename Stages<C>::A, C::kDepth>;
  const char* source;
  int64_t pass_bytes;
  int depth_left;

 public:
  __device__ void start(const MmaParams& p, const MmaTile& tile, int part_of_k) {
    constexpr int kPerCol = C::kGate == Gate::Interleaved ? 2 : 1;
    const int v = Own::vector();
    const WeightPart& part = p.a[C::kGate == Gate::Split ? v / 4 % 2 : part_of_k];
    const int col = tile.col + (C::kGate == Gate::Split ? v / 8 * 32 + v % 4 * 8 : 8 / kPerCol * v);
    source = part.values + tile.group * part.group_bytes + Own::row() * part.row_bytes + int64_t(2 * kPerCol) * col;
    pass_bytes = Own::kPassRows * part.row_bytes;
    depth_left = col < p.cols ? p.depth - Own::row() : 0;
  }

  __device__ void issue(const MmaParams&, char* array, int) {
#pragma unroll
    for (int pass = 0; pass < Own::kPasses; ++pass, source += pass_bytes)
      Own::copy(array, pass, source, pass * Own::kPassRows < depth_left);
    depth_left -= C::kDepth;
  }
};

// A tile's tokens, which may be gathered.
template <class C>
class TokenLoad {
  using Own = Share<C, typename Stages<C>::B, C::kWidth>;
  const char* column;
  int sources[Own::kPasses];  // each pass's row, or -1

 public:
  __device__ void start(const MmaParams& p, const MmaTile& tile, int part_of_k) {
    column = p.b[part_of_k].data + 16 * Own::vector();
#pragma unroll
    for (int pass = 0; pass < Own::kPasses; ++pass) {
      const int row = Own::row() + pass * Own::kPassRows;
      sources[pass] = row >= tile.rows ? -1 : p.b_index ? p.b_index[tile.row + row] : tile.row + row;
    }
  }

  __device__ void issue(const MmaParams& p, char* array, int k) {
    const bool exists = 8 * Own::vector() < p.depth - k;
#pragma unroll
    for (int pass = 0; pass < Own::kPasses; ++pass)
      Own::copy(array, pass, column + unsigned(sources[pass]) * p.b[0].row_bytes, exists, sources[pass]);
    column += 16 * Own::kVectors;
  }

  // Puts the vectors that this thread has copied in the order in which 4-bit weights are decoded. Doing so here, once,
  // spares every warp that reads them.
  __device__ void reorder(char* array) const {
    constexpr int kBatch = Own::kPasses < 4 ? Own::kPasses : 4;
    static_assert(Own::kPasses % kBatch == 0);
#pragma unroll
    for (int first = 0; first < Own::kPasses; first += kBatch) {
      if (sources[first] < 0) break;
      uint4 vectors[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) vectors[i] = *reinterpret_cast<const uint4*>(Own::target(array, first + i));
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        *reinterpret_cast<uint4*>(Own::target(array, first + i)) = in_decoded_order(vectors[i]);
    }
  }
};

// Either operand of wgrad: some columns of the group's rows, which may be gathered.
template <class C, bool IsA>
class ReducedLoad {
  using Own = Share<C, cute::conditional_t<IsA, typename Stages<C>::A, typename Stages<C>::B>, C::kDepth>;
  const char* column;
  int row, end;
  int sources[Own::kPasses];  // the next step's rows, or -1; they are looked up a step before they are needed

  __device__ void look_up(const MmaParams& p) {
    const int* index = IsA ? p.a_index : p.b_index;
#pragma unroll
    for (int pass = 0; pass < Own::kPasses; ++pass, row += Own::kPassRows) {
      sources[pass] = row < end ? row : -1;
      if (index && row < end) sources[pass] = index[row];
    }
  }

 public:
  __device__ void start(const MmaParams& p, const MmaTile& tile, int) {
    const int col = (IsA ? tile.col : tile.row) + 8 * Own::vector();
    column = (IsA ? p.a[0].values : p.b[0].data) + 2 * int64_t(col);
    row = tile.reduced.start + Own::row();
    end = col < (IsA ? p.cols : tile.row + tile.rows) ? tile.reduced.start + tile.reduced.rows : 0;
    look_up(p);
  }

  __device__ void issue(const MmaParams& p, char* array, int) {
    const int64_t row_bytes = IsA ? p.a[0].row_bytes : p.b[0].row_bytes;
#pragma unroll
    for (int pass = 0; pass < Own::kPasses; ++pass)
      Own::copy(array, pass, column + unsigned(sources[pass]) * row_bytes, sources[pass] >= 0);
    look_up(p);
  }
};

// The scales, or the zero points, of one row of A for each thread.
template <class C, class Ring, GroupField PackedScales::* Field>
class RingLoad {
  static_assert(C::kRowsOfA == C::kThreads);
  const char* source;  // the next vector
  int byte;            // where that starts within the row; more than any step needs if the row is past the end of A

  __device__ static const GroupField& field(const MmaParams& p) {
    return part_of_row<C>(p, Stages<C>::row_of_ring(threadIdx.x)).scales.*Field;
  }

  // Nothing is read past the end of a row. The zeros that take its place keep a neighbour's NaN out.
  __device__ void copy_next(const MmaParams& p, char* rings) {
    char* target = rings + threadIdx.x * Ring::kPitch + reinterpret_cast<uintptr_t>(source) % Ring::kBytes;
    const int valid = min(max((p.a[0].scales.*Field).row_bytes - byte, 0), 16);
    if (C::kScalesEndMidVector && valid > 0 && source + 16 > field(p).end) {
      copy_last_vector(target, source, valid);
    } else {
      copy_vector(target, source, valid);
    }
    source += 16, byte += 16;
  }

 public:
  __device__ void start(const MmaParams& p, const MmaTile& tile, char* rings) {
    const int col = tile.col + Stages<C>::row_of_ring(threadIdx.x) / Position<C>::kParts;
    const char* row = row_start(field(p), tile.group, col);
    byte = -int(reinterpret_cast<uintptr_t>(row) % 16), source = row + byte;
    if (col < p.cols) {
      copy_next(p, rings);
    } else {
      byte = 0x7fffffff;
      for (int at = 0; at < Ring::kBytes; at += 16)  // Stale scales could keep the warp from a decoder's shortcut.
        *reinterpret_cast<uint4*>(rings + threadIdx.x * Ring::kPitch + at) = {};
    }
  }

  __device__ void issue(const MmaParams& p, char* rings, unsigned k) {
    if (byte <= Ring::byte_of(k + C::kDepth - 1)) copy_next(p, rings);
  }
};

// The scales that change along k. This general form is for FP8 by block, and does nothing for weights that have none.
template <class C, bool = C::kBits == 4>
class ScaleLoad {
  const float* row;

 public:
  __device__ void start(const MmaParams& p, const MmaTile& tile, char*) {
    if constexpr (C::kScalesByBlock) {
      const int col = min(tile.col + int(threadIdx.x) / 2 * C::kPlaces / Position<C>::kParts, p.cols - 1);
      row = part_of_row<C>(p, threadIdx.x).scales.global_scale.template of_row<kScaleBlock>(tile.group, col);
    }
  }

  __device__ void issue(const MmaParams& p, char* stage, char*, unsigned k) const {
    if constexpr (C::kScalesByBlock) {
      static_assert(kScaleBlock % C::kDepth == 0 && Stages<C>::kBlockScales <= C::kThreads);
      const float* scale = row + k / kScaleBlock * part_of_row<C>(p, threadIdx.x).scales.global_scale.step_stride;
      float* target = reinterpret_cast<float*>(stage + Stages<C>::kScales) + threadIdx.x;
      if (threadIdx.x < Stages<C>::kBlockScales) cute::SM80_CP_ASYNC_CACHEALWAYS<float>::copy(*scale, *target);
    }
  }
};

template <class C>
class ScaleLoad<C, true> {
  RingLoad<C, typename Stages<C>::Scales, &PackedScales::scales> scales;
  RingLoad<C, typename Stages<C>::Zeros, &PackedScales::zeros> zeros;

 public:
  __device__ void start(const MmaParams& p, const MmaTile& tile, char* rings) {
    scales.start(p, tile, rings);
    if (C::Stored::kHasZeros) zeros.start(p, tile, rings + Stages<C>::kZeros);
  }

  __device__ void issue(const MmaParams& p, char*, char* rings, int k) {
    scales.issue(p, rings, k);
    if (C::Stored::kHasZeros) zeros.issue(p, rings + Stages<C>::kZeros, k);
  }
};

// Runs C::kStages - 1 steps ahead of the main loop. Each call of issue() commits one group of copies, even after the
// last step, so that the main loop can always wait for all but a fixed number of them.
template <class C>
class Loader {
  using S = Stages<C>;
  static constexpr bool kIsWgrad = C::kRagged == Ragged::Depth;
  using Weights = cute::conditional_t<C::kMajorA == Major::K, WeightLoad<C>, TransposedWeightLoad<C>>;
  const MmaParams& p;
  S& shared;
  cute::conditional_t<kIsWgrad, ReducedLoad<C, true>, Weights> a;
  cute::conditional_t<kIsWgrad, ReducedLoad<C, false>, TokenLoad<C>> b;
  ScaleLoad<C> scales;
  int step, stage;

  __device__ int part_steps(const MmaTile& tile) const {
    return div_up(kIsWgrad ? tile.reduced.rows : p.depth, C::kDepth);
  }

 public:
  __device__ Loader(const MmaParams& p, S& shared) : p(p), shared(shared) {}

  __device__ int steps(const MmaTile& tile) const { return C::kPartsOfK * part_steps(tile); }

  // No thread may still be reading the stages.
  __device__ void start(const MmaTile& tile) {
    step = stage = 0;
    a.start(p, tile, 0), b.start(p, tile, 0), scales.start(p, tile, shared.rings);
#pragma unroll 1
    for (int i = 1; i < C::kStages; ++i) issue(tile);
  }

  __device__ void issue(const MmaTile& tile) {
    if (C::kPartsOfK == 2 && step == part_steps(tile)) a.start(p, tile, 1), b.start(p, tile, 1);
    // wgrad goes on copying zeros after its last step. A branch would keep its copies from overlapping the MMAs.
    if (kIsWgrad || step < steps(tile)) {
      const int k = (C::kPartsOfK == 2 && step >= part_steps(tile) ? step - part_steps(tile) : step) * C::kDepth;
      char* target = shared.stages[stage];
      a.issue(p, target, k), b.issue(p, target + S::kB, k), scales.issue(p, target, shared.rings, k);
    }
    cute::cp_async_fence();
    ++step, stage = next(stage);
  }

  __device__ static void finish() {
    if (kIsWgrad) cute::cp_async_wait<0>();  // Otherwise its zeros could overtake the next tile's copies.
  }

  __device__ static int next(int stage) { return stage == C::kStages - 1 ? 0 : stage + 1; }

  // Waits until the oldest step in flight has arrived, and until every thread has read all of the one before it.
  __device__ void wait(int arriving_stage) const {
    cute::cp_async_wait<C::kStages - 2>();
    if constexpr (C::kBits == 4) {
      asm volatile("" ::: "memory");  // CUTLASS's wait does not stop the compiler from moving loads across it.
      b.reorder(shared.stages[arriving_stage] + S::kB);
    }
    __syncthreads();
  }
};

}  // namespace moe_gemm
