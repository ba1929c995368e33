// Brings FP8 block scales into their ring, from any strides. They complete on the same barrier as the step's operands.
#pragma once

#include "fp8.cuh"
#include "hopper/pipeline.cuh"

namespace moe_gemm {

template <class C, bool Enabled>
struct ScaleLoad {
  __device__ void start(const GemmParams&, const Work&) {}
  __device__ void issue(Shared<C>&) {}
};

// One warp copies them, a row per lane. As in Gather, every copy keeps an address register of its own.
template <class C>
class ScaleLoad<C, true> {
  using Slot = ScaleSlot<C>;
  static constexpr int kPasses = div_up(C::kWidth, 32);
  ScaleCursor<C> slot{0};
  const float *b[kPasses], *a;  // one step before the next
  int64_t b_stride, a_stride;
  int rows;  // at or after this lane's first
  bool has_slice;

  __device__ static void copy(float* target, const float*& source, int64_t stride, bool wanted) {
    source += stride;
    asm volatile("" : "+l"(source));
    const uint32_t address = cute::cast_smem_ptr_to_uint(target);
    if (wanted) asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address), "l"(source));
  }

 public:
  __device__ void start(const GemmParams& p, const Work& work) {
    const int lane = lane_index(), panel = lane / Slot::kSlicesPerPanel;
    const WeightScales& w = p.w_scale[panel_part<C>(panel)];
    rows = work.rows - lane, a_stride = w.step_stride, b_stride = p.x_scale.step_stride;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      int row = work.row + lane + 32 * i;
      if constexpr (C::kGathered == Operand::B) row = 32 * i < rows ? p.gather_index[row] : 0;
      b[i] = p.x_scale.data + row * p.x_scale.row_stride - b_stride;
    }
    const int col = panel_column<C>(work, panel) + lane % Slot::kSlicesPerPanel * 16;
    has_slice = panel < C::kPanels && col < p.cols;
    a = w.of_row<kScaleBlock>(work.group, col) - a_stride;
  }

  __device__ void issue(Shared<C>& s) {
    Slot& target = s.scales.slots[slot.index];
    ++slot;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPasses; ++i)
      copy(target.b + Slot::position(lane_index()) + 32 * i, b[i], b_stride, 32 * i < rows);
    copy(target.a + lane_index(), a, a_stride, has_slice);
  }
};

}  // namespace moe_gemm
