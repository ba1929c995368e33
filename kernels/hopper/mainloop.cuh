// The one main loop: a consumer warpgroup multiplies its panels of A with the tile's rows of B, step by step.
#pragma once

#include "hopper/mma.cuh"
#include "hopper/pipeline.cuh"
#include "hopper/promotion.cuh"

namespace moe_gemm {

template <class C>
class MainLoop {
  static constexpr bool kPromotes = C::kPromotion != Promotion::None;
  Shared<C>& s;
  static constexpr int kAtomBytes = (C::kBOnM ? 2 : 1) * kPanelBytes;  // of A
  const int consumer;
  const Descriptor<C::kMajorA> a;
  const Descriptor<C::kMajorB> b;
  Cursor<C::kStages> stage{0};
  ScaleCursor<C> scale_slot{0};
  int first_scale;   // of this thread, among a step's scales of B
  int previous = 0;  // the stage that MMAs in flight may still read

 public:
  // The warpgroups divide the operand on the M side between them.
  __device__ MainLoop(Shared<C>& s, int consumer)
      : s(s),
        consumer(consumer),
        a(s.a[0] + (C::kBOnM ? 0 : consumer * C::kAtoms * kPanelBytes)),
        b(s.b[0] + (C::kBOnM ? consumer * kPanelBytes : 0)) {
    // Through a shuffle, or ptxas derives it afresh between the MMAs of every step.
    first_scale = Promoter<C, C::kWidth>::first_scale(consumer);
    if (C::kPromotion == Promotion::Scaled) first_scale = __shfl_sync(kWholeWarp, first_scale, lane_index());
  }

  CUTLASS_DEVICE void run(const GemmParams& p, const Work& work, Accumulators<C>& acc) {
    const int steps = step_count<C>(p, work);
    if (steps == 0) return acc.clear();
    // Slices of wgrad's first step that lie wholly before the group hold only zeros.
    const int skipped = C::kRagged == Ragged::Depth ? -first_reduced_row<C>(work) / 16 : 0;
    if (C::kBOnM && work.rows <= consumer * kPanelRows) return sit_out(steps, acc);
    dispatch<C::kBOnM ? C::kWidth : C::kWidthStep, C::kWidth>(work.rows, steps, skipped, acc);
    if constexpr (!kPromotes) release(previous);
  }

 private:
  // For a warpgroup that has no rows in this tile.
  CUTLASS_DEVICE void sit_out(int steps, Accumulators<C>& acc) {
    for (int step = 0; step < steps; ++step, ++stage, ++scale_slot) {
      s.stages.full[stage.index].wait(stage.phase);
      __syncwarp();
      release(stage.index);
    }
    acc.clear();
  }

  // Bisects for the narrowest MMA that covers the rows.
  template <int Low, int High>
  CUTLASS_DEVICE void dispatch(int rows, int steps, int skipped, Accumulators<C>& acc) {
    if constexpr (Low == High) {
      multiply<Low>(steps, skipped, acc);
    } else {
      constexpr int kMiddle = (Low + High) / (2 * C::kWidthStep) * C::kWidthStep;
      if (rows <= kMiddle) {
        dispatch<Low, kMiddle>(rows, steps, skipped, acc);
      } else {
        dispatch<kMiddle + C::kWidthStep, High>(rows, steps, skipped, acc);
      }
    }
  }

  // Every warp reports for itself, to each block whose loads write this stage.
  __device__ void release(int index) const {
    if constexpr (C::kCluster > 1) {
      s.stages.empty[index].arrive(lane_index(), lane_index() < C::kCluster);
    } else if (lane_index() == 0) {
      s.stages.empty[index].arrive();
    }
  }

  template <int Width>
  CUTLASS_DEVICE void issue(int atom, int slice, float* sums, bool add) const {
    const uint64_t from_a = a.at(stage.index * sizeof(s.a[0]) + atom * kAtomBytes, slice);
    const uint64_t from_b = b.at(stage.index * sizeof(s.b[0]), slice);
    mma<C, Width>(C::kBOnM ? from_b : from_a, C::kBOnM ? from_a : from_b, sums, add);
  }

  template <int Width>
  CUTLASS_DEVICE void issue_slice(int slice, Accumulators<C, Width>& acc) const {
#pragma unroll
    for (int atom = 0; atom < C::kAtoms; ++atom) issue<Width>(atom, slice, acc.sums[atom], true);
  }

  // One step's MMAs stay in flight while the next step's are issued.
  template <int Width>
  CUTLASS_DEVICE void pipelined_step(bool is_first, Accumulators<C, Width>& acc) {
    cute::warpgroup_arrive();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) issue_slice<Width>(slice, acc);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    if (!is_first) release(previous);
    previous = stage.index;
  }

  // Each atom's products go to the same scratch registers, and are added to the sums at once. The other warpgroup's
  // MMAs fill the gap.
  template <int Width>
  CUTLASS_DEVICE void promoted_step(Accumulators<C, Width>& acc) {
    Promoter<C, Width> promoter;
#pragma unroll
    for (int atom = 0; atom < C::kAtoms; ++atom) {
      Accumulators<C, Width, 1> products;
      cute::warpgroup_arrive();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) issue<Width>(atom, slice, products.sums[0], slice > 0);
      cute::warpgroup_commit_batch();
      compiler_fence();
      if (atom == 0) promoter.read(s, scale_slot.index, consumer, first_scale);
      cute::warpgroup_wait<0>();
      products.fence();
      if (atom == C::kAtoms - 1) {
        __syncwarp();  // every lane reads scales, and one lane speaks for all
        release(stage.index);
      }
      promoter.add(atom, acc.sums[atom], products.sums[0]);
      acc.fence();
    }
    ++scale_slot;
  }

  template <int Width>
  CUTLASS_DEVICE void multiply(int steps, int skipped, Accumulators<C>& result) {
    // Each width has its own registers and starts them at zero. If the widths share an array, ptxas copies and spills
    // it where their paths meet; if a first MMA overwrites instead of adding, it serialises the MMAs.
    Accumulators<C, Width> acc;
    acc.clear();
    acc.fence();
    int step = 0;
    if constexpr (C::kRagged == Ragged::Depth) {
      s.stages.full[stage.index].wait(stage.phase);
#pragma unroll 1
      for (int slice = skipped; slice < kSlices; ++slice) {
        cute::warpgroup_arrive();
        issue_slice<Width>(slice, acc);
        cute::warpgroup_commit_batch();
      }
      previous = stage.index;
      ++step, ++stage;
    }
#pragma unroll 1
    for (; step < steps; ++step, ++stage) {
      s.stages.full[stage.index].wait(stage.phase);
      if constexpr (kPromotes) {
        promoted_step(acc);
      } else {
        pipelined_step(step == 0, acc);
      }
    }
    if constexpr (!kPromotes) cute::warpgroup_wait<0>();
    acc.fence();
    result.for_each([&](float& sum, int atom, int i) { sum = i < Width / 2 ? acc.sums[atom][i] : 0; });
  }
};

}  // namespace moe_gemm
