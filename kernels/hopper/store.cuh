// The last part of an epilogue: moves 64 columns of a consumer's results from registers to global memory.
//
// A chunk of rows at a time goes into a staging buffer in shared memory, which transposes swap-AB accumulators into
// row-major order. A TMA store then writes it out asynchronously, so the last chunks overlap the next tile's main loop.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "hopper/pipeline.cuh"
#include "vectors.cuh"

namespace moe_gemm {

template <class C>
class TileStore {
  using Output = typename C::Output;
  static constexpr int kBoxes = sizeof(Output) / 2;  // 64 columns of FP32 take two lines
  Shared<C>& s;
  const int consumer, thread = threadIdx.x % 128;
  int buffer = 0;

 public:
  static constexpr int kChunkRows = C::kStoreLines / kBoxes;
  static_assert(kChunkRows % 16 == 0);

  __device__ TileStore(Shared<C>& s, int consumer) : s(s), consumer(consumer) {}

  // Stores all the tile's rows of the 64 columns from `col` on. value(i) returns the result for accumulator index i.
  template <class Value>
  CUTLASS_DEVICE void write(const TensorMap& map, const WorkTile& work, int col, bool accumulate, Value value) {
#pragma unroll
    for (int first = 0; first < C::kWidth; first += kChunkRows) {
      if (first >= work.rows) break;
      write_chunk(map, work, first, col, accumulate, [&] { stage(first, work.rows, value); });
    }
  }

  // Stores the chunk that begins at the tile's row `first`. It waits until TMA has finished reading the current staging
  // buffer, and calls fill() to put the chunk there.
  template <class Fill>
  CUTLASS_DEVICE void write_chunk(const TensorMap& map, const WorkTile& work, int first, int col, bool accumulate,
                                  Fill fill) {
    if (thread == 0) cute::tma_store_wait<C::kStoreBuffers - 1>();
    sync();
    fill();
    cutlass::arch::fence_view_async_shared();
    sync();
    if (thread == 0) issue_tma_store(map, work, first, col, accumulate);
    next_buffer();
  }

  // Waits for the outstanding TMA stores, since the block must not exit while they read its shared memory.
  __device__ void finish() const {
    if (thread == 0) cute::tma_store_wait<0>();
  }

  __device__ void sync() const {
    compiler_fence();
    cutlass::arch::NamedBarrier::sync(128, consumer);
    compiler_fence();
  }

  __device__ void next_buffer() { buffer = (buffer + 1) % C::kStoreBuffers; }

  // The address of a 16-byte vector in a line of the current staging buffer, with TMA's 128-byte swizzle applied.
  __device__ char* vector_address(int line, int vector) const { return vector_address_of(consumer, line, vector); }

  __device__ char* vector_address_of(int owner, int line, int vector) const {
    return s.staging[owner][buffer] + line * kLineBytes + (vector ^ line % 8) * 16;
  }

  // Transposes the chunk that begins at the tile's row `first` into the current staging buffer.
  template <class Value>
  CUTLASS_DEVICE void stage(int first, int rows, Value value) const {
    const int lane = lane_index(), warp = thread / 32;
#pragma unroll
    for (int row = 0; row < kChunkRows && first + row < C::kWidth; row += 16) {
      if (row % 32 == 0 && first + row >= rows) break;
      Floats<8> values;
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = value((first + row) / 2 + i);
      if constexpr (sizeof(Output) == 2) {
        const uint4 r = pack<Output>(values);
        // Separating interleaved gate and up rows leaves a warp with eight columns in each half of the 64.
        const int half = lane / 8 % 2, vector = C::kGate == Gate::Interleaved ? 4 * half + warp : 2 * warp + half;
        char* target = vector_address(row + lane % 8 + lane / 16 * 8, vector);
        cute::SM90_U16x8_STSM_T::copy(r.x, r.y, r.z, r.w, *reinterpret_cast<cute::uint128_t*>(target));
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int line = warp / 2 * kChunkRows + row + i / 4 * 8 + lane % 4 * 2 + i % 2;
          const int col = warp % 2 * 16 + i / 2 % 2 * 8 + lane / 4;
          reinterpret_cast<float*>(vector_address(line, col / 4))[col % 4] = values[i];
        }
      }
    }
  }

 private:
  __device__ void issue_tma_store(const TensorMap& map, const WorkTile& work, int first, int col,
                                  bool accumulate) const {
    int y = work.row + first, z = work.group;
    if constexpr (C::kRagged == Ragged::Rows) {
      // A TMA store writes a whole box, but this one must stop at the tile's last row. To avoid rewriting the TMA
      // descriptor, the host gives its y and z axes both a stride of one row, a base kChunkRows rows before the tensor,
      // and a y extent of kChunkRows. Starting y at `valid` short of that extent puts the surplus rows out of bounds,
      // so the hardware drops them, and z moves the box to the right place.
      const int valid = min(kChunkRows, work.rows - first);
      z = y + valid;
      y = kChunkRows - valid;
    }
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const char* source = vector_address(box * kChunkRows, 0);
      if (sizeof(Output) == 4 && accumulate) {
        cute::SM90_TMA_REDUCE_ADD_3D::copy(&map, source, col + 32 * box, y, z);
      } else {
        cute::SM90_TMA_STORE_3D::copy(&map, source, col + 32 * box, y, z);
      }
    }
    cute::tma_store_arrive();
  }
};

}  // namespace moe_gemm
