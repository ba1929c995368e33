// The one main loop: a consumer warpgroup multiplies its panels of A with the tile's rows of B, step by step.
#pragma once

#include "hopper/mma.cuh"
#include "hopper/pipeline.cuh"
#include "hopper/promotion.cuh"

namespace moe_gemm {

template <class C>
class MainLoop {
  static constexpr bool kPromotes = C::kPromotion != Promotion::None;
  static constexpr int kAtomBytes = (C::kBOnM ? 2 : 1) * kPanelBytes;  // of A
  Shared<C>& s;
  const int consumer;
  Cursor<C::kStages> stage{0};
  unsigned scale_line = 0;  // of the tile's first step, among A's scales
  int previous = 0;         // the stage that MMAs in flight may still read

  // A warpgroup's operands in one stage.
  struct Operands {
    Descriptor<C::kMajorA> a;
    Descriptor<C::kMajorB> b;

    __device__ Operands moved(int stages) const {
      Operands result = *this;
      result.a.move(stages * int(sizeof(s.a[0]))), result.b.move(stages * int(sizeof(s.b[0])));
      return result;
    }

    template <int Width>
    CUTLASS_DEVICE void issue(int atom, int slice, float* sums, bool add) const {
      const uint64_t from_a = a.at(atom * kAtomBytes, slice), from_b = b.at(0, slice);
      mma<C, Width>(C::kBOnM ? from_b : from_a, C::kBOnM ? from_a : from_b, sums, add);
    }
  };

 public:
  __device__ MainLoop(Shared<C>& s, int consumer) : s(s), consumer(consumer) {}

  CUTLASS_DEVICE void run(const Work& work, Accumulators<C>& acc) {
    if (work.steps == 0) return acc.clear();
    if constexpr (C::kBOnM) {
      const Share<C> share(work, consumer);
      if (share.by_panels) {
        multiply<C::kWidth, 1>(work, acc);
      } else if (C::kActivates && work.rows <= share.first_row) {
        sit_out(work.steps, acc);
      } else {
        multiply<C::kWidth, C::kAtoms>(work, acc);
      }
    } else {
      dispatch<C::kWidthStep, C::kWidth>(work, acc);
    }
    if constexpr (!kPromotes) release(previous);
    if constexpr (C::kPromotion == Promotion::Scaled) scale_line = ScaleRing<C>::after_tile(scale_line, work.steps);
  }

 private:
  // For a warpgroup that has no rows in this tile.
  CUTLASS_DEVICE void sit_out(int steps, Accumulators<C>& acc) {
    for (int step = 0; step < steps; ++step, ++stage) {
      s.stages.full[stage.index].wait(stage.phase);
      __syncwarp();
      release(stage.index);
    }
    acc.clear();
  }

  // Bisects for the narrowest MMA that covers the rows.
  template <int Low, int High>
  CUTLASS_DEVICE void dispatch(const Work& work, Accumulators<C>& acc) {
    if constexpr (Low == High) {
      multiply<Low, C::kAtoms>(work, acc);
    } else {
      constexpr int kMiddle = (Low + High) / (2 * C::kWidthStep) * C::kWidthStep;
      if (work.rows <= kMiddle) {
        dispatch<Low, kMiddle>(work, acc);
      } else {
        dispatch<kMiddle + C::kWidthStep, High>(work, acc);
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

  // The warpgroups divide the operand on the M side between them.
  __device__ Operands first_stage(const Share<C>& share) const {
    const int panel = C::kBOnM ? share.first_panel : consumer * C::kAtoms, row = C::kBOnM ? share.first_row : 0;
    return {Descriptor<C::kMajorA>(s.a[0] + panel * kPanelBytes), Descriptor<C::kMajorB>(s.b[0] + row * kLineBytes)};
  }

  template <int Width>
  CUTLASS_DEVICE void issue_slice(const Operands& first, int slice, Accumulators<C, Width>& acc) const {
#pragma unroll
    for (int atom = 0; atom < C::kAtoms; ++atom)
      first.moved(stage.index).template issue<Width>(atom, slice, acc.sums[atom], true);
  }

  // One step's MMAs stay in flight while the next step's are issued.
  template <int Width>
  CUTLASS_DEVICE void pipelined_steps(const Work& work, Accumulators<C, Width>& acc) {
    const Operands first = first_stage({work, consumer});
    int step = 0;
    if constexpr (C::kRagged == Ragged::Depth) {
      s.stages.full[stage.index].wait(stage.phase);
      // Slices that lie wholly before the group hold only zeros.
#pragma unroll 1
      for (int slice = -first_reduced_row<C>(work) / 16; slice < kSlices; ++slice) {
        cute::warpgroup_arrive();
        issue_slice<Width>(first, slice, acc);
        cute::warpgroup_commit_batch();
      }
      previous = stage.index;
      ++step, ++stage;
    }
#pragma unroll 1
    for (; step < work.steps; ++step, ++stage) {
      s.stages.full[stage.index].wait(stage.phase);
      cute::warpgroup_arrive();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) issue_slice<Width>(first, slice, acc);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (step > 0) release(previous);
      previous = stage.index;
    }
    cute::warpgroup_wait<0>();
  }

  // Each atom's products go to the same scratch registers, and are added to the sums at once. The other warpgroup's
  // MMAs fill that gap only if it holds nothing else, so all other work comes while this warpgroup's own MMAs run.
  template <int Width, int Atoms>
  CUTLASS_DEVICE void promoted_steps(const Work& work, Accumulators<C, Width, Atoms>& acc) {
    const Share<C> share(consumer, Atoms < C::kAtoms);
    Promoter<C, Width> promoter(work, share, consumer, scale_line);
    Accumulators<C, Width, 1> products;
    Operands operands = first_stage(share).moved(stage.index);
    bool holds_previous = false;
    const auto release_previous = [&] {
      __syncwarp();  // every lane reads scales, and one lane speaks for all
      if (holds_previous) release(previous);
      holds_previous = false;
    };
    const auto promote = [&](int atom) {
      cute::warpgroup_wait<0>();
      products.fence();
      promoter.add(atom, acc.sums[atom], products.sums[0]);
      acc.fence();
    };
    // Leaves the last atom's MMAs in flight. Returns whether the next stage has arrived, which warps can disagree on.
    const auto start_step = [&] {
#pragma unroll
      for (int atom = 0; atom < Atoms; ++atom) {
        if (atom > 0) promote(atom - 1);
        cute::warpgroup_arrive();
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice)
          operands.template issue<Width>(atom, slice, products.sums[0], slice > 0);
        cute::warpgroup_commit_batch();
        compiler_fence();
        if (atom == 0) release_previous(), promoter.read(s.scales, stage.index);
      }
      previous = stage.index, holds_previous = true;
      ++stage;
      // From the last descriptors: ptxas would put off deriving them from the index until they are needed.
      operands = operands.moved(stage.index ? 1 : 1 - C::kStages);
      return s.stages.full[stage.index].test_wait(stage.phase);
    };
    s.stages.full[stage.index].wait(stage.phase);
    // With the first step apart, the loop turns while MMAs run too. ptxas keeps instructions in their basic block.
    bool ready = start_step();
#pragma unroll 1
    for (int left = work.steps - 1; left > 0; --left) {
      promote(Atoms - 1);
      if (!ready) {
        release_previous();  // the loads are behind, so they need it now
        s.stages.full[stage.index].wait(stage.phase);
      }
      ready = start_step();
    }
    cute::warpgroup_wait<0>();
    release_previous();
    promote(Atoms - 1);
  }

  template <int Width, int Atoms>
  CUTLASS_DEVICE void multiply(const Work& work, Accumulators<C>& result) {
    // Each width has its own registers and starts them at zero. If the widths share an array, ptxas copies and spills
    // it where their paths meet; if a first MMA overwrites instead of adding, it serialises the MMAs.
    Accumulators<C, Width, Atoms> acc;
    acc.clear();
    acc.fence();
    if constexpr (kPromotes) {
      promoted_steps(work, acc);
    } else {
      pipelined_steps(work, acc);
    }
    acc.fence();
    result.for_each([&](float& sum, int atom, int i) { sum = atom < Atoms && i < Width / 2 ? acc.sums[atom][i] : 0; });
  }
};

}  // namespace moe_gemm
