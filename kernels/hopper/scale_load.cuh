// Brings FP8 block scales into their ring, from any strides. They complete on the same barrier as the step's operands.
#pragma once

#include "fp8.cuh"
#include "hopper/pipeline.cuh"

namespace moe_gemm {

template <class C, bool Enabled>
struct ScaleLoad {
  __device__ void start(const GemmParams&, const Work&) {}
  __device__ void issue(const GemmParams&, Shared<C>&, const Work&, int) {}
};

// A warp copies eight rows of kScaleBatch steps at a time. Step by step, row-major scales would take a sector each.
template <class C>
class ScaleLoad<C, true> {
  static constexpr bool kGathers = C::kGathered == Operand::B;
  static constexpr int kSlots = C::kStages + kScaleBatch;
  Cursor<kSlots> slot{0};
  int tokens[kGathers ? div_up(C::kWidth, 32) : 1];  // of the rows 32 * i + lane

  __device__ static void copy(float* target, const float* source) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(cute::cast_smem_ptr_to_uint(target)), "l"(source));
  }

 public:
  __device__ void start(const GemmParams& p, const Work& work) {
    if constexpr (kGathers) {
#pragma unroll
      for (int i = 0; i < div_up(C::kWidth, 32); ++i)
        tokens[i] = 32 * i + lane_index() < work.rows ? p.gather_index[work.row + 32 * i + lane_index()] : 0;
    }
  }

  __device__ void issue(const GemmParams& p, Shared<C>& s, const Work& work, int first_step) {
    const int index = slot.index + lane_index() % kScaleBatch, step = first_step + lane_index() % kScaleBatch;
    ++slot;
    __syncwarp();
    if (first_step % kScaleBatch) return;
    auto& target = s.scales.slots[index < kSlots ? index : index - kSlots];
    const int first = lane_index() / kScaleBatch, rows = step < p.steps ? work.rows : 0;
    const float* column = p.x_scale.data + step * p.x_scale.step_stride;
    // Unrolled, the addresses would be kept from step to step, and spill.
#pragma unroll 1
    for (int base = 0; base < work.rows; base += 32) {
      int held = 0;
#pragma unroll
      for (int i = 0; kGathers && i < div_up(C::kWidth, 32); ++i) held = base == 32 * i ? tokens[i] : held;
#pragma unroll
      for (int offset = first; offset < first + 32; offset += 8) {
        const int row = base + offset, token = kGathers ? __shfl_sync(kWholeWarp, held, offset) : work.row + row;
        if (row < rows) copy(target.b + base + target.position(offset), column + token * p.x_scale.row_stride);
      }
    }
#pragma unroll 1
    for (int slice = first; slice < 4 * C::kPanels && step < p.steps; slice += 8) {
      const int atom = slice / 4 % C::kAtoms, col = atom_column<C>(work, slice / 4 / C::kAtoms, atom) + slice % 4 * 16;
      const WeightScales& w = p.w_scale[C::kGate == Gate::Split ? atom : 0];
      if (col < p.cols) copy(target.a + slice, w.of_row<kScaleBlock>(work.group, col) + step * w.step_stride);
    }
  }
};

}  // namespace moe_gemm
