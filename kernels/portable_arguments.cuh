// The problem-size, pointer and stride arrays that CUTLASS's GemmGrouped reads: D = A B + C for each problem.
#pragma once

#include "plan.cuh"

namespace moe_gemm {

// One allocation: the pointers of A, B, C and D, their leading dimensions, then (m, n, k), each for `count` problems.
struct PortableArguments {
  int64_t* data;
  int64_t count;

  __device__ int64_t* pointers(int operand) const { return data + operand * count; }
  __device__ int64_t* strides(int operand) const { return data + (4 + operand) * count; }
  __device__ int3* sizes() const { return reinterpret_cast<int3*>(data + 8 * count); }
};

// A group's matrix lies at base + start * row_bytes + group * group_bytes.
struct PortableOperand {
  int64_t base, row_bytes, group_bytes, stride;
};

// What the setup kernel needs to fill the arrays.
struct PortableRequest {
  PortableArguments arguments;
  PortableOperand operands[4];
  int m, n, k;    // -1 stands for the group's row count
  int zero_gaps;  // rows in no group become problems with k = 0 and no C, whose result is zero

  __device__ explicit operator bool() const { return arguments.data != nullptr; }

  __device__ void write_group(int group, Span span, int gap_start) const {
    write(zero_gaps ? 2 * group + 1 : group, group, span.start, {m < 0 ? span.rows : m, n, k < 0 ? span.rows : k},
          true);
    write_gap(group, gap_start, span.start);
  }

  // The rows from `start` to `end`, which lie before `group`.
  __device__ void write_gap(int group, int start, int end) const {
    if (zero_gaps) write(2 * group, 0, start, {end - start, n, 0}, false);
  }

 private:
  __device__ void write(int problem, int group, int start, int3 size, bool has_c) const {
    arguments.sizes()[problem] = size;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const PortableOperand& o = operands[i];
      arguments.pointers(i)[problem] = i != 2 || has_c ? o.base + start * o.row_bytes + group * o.group_bytes : 0;
      arguments.strides(i)[problem] = o.stride;
    }
  }
};

}  // namespace moe_gemm
