// Moves a warpgroup's 64 columns from registers to global memory, a chunk of rows at a time. Shared memory transposes
// them on the way, and TMA writes them while the next tile is already being multiplied.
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

  __device__ TileStore(Shared<C>& s, int consumer) : s(s), consumer(consumer) {}

  // value(i) is the result for accumulator index i.
  template <class Value>
  CUTLASS_DEVICE void write(const TensorMap& map, const Work& work, int col, bool accumulate, Value value) {
#pragma unroll
    for (int first = 0; first < C::kWidth; first += kChunkRows) {
      if (first >= work.rows) break;
      write_chunk(map, work, first, col, accumulate, [&] { stage(first, work.rows, value); });
    }
  }

  // Stores the tile's rows from `first` on, once fill() has put them into the present buffer.
  template <class Fill>
  CUTLASS_DEVICE void write_chunk(const TensorMap& map, const Work& work, int first, int col, bool accumulate,
                                  Fill fill) {
    if (thread == 0) cute::tma_store_wait<C::kStoreBuffers - 1>();
    sync();
    fill();
    cutlass::arch::fence_view_async_shared();
    sync();
    if (thread == 0) send(map, work, first, col, accumulate);
    next_buffer();
  }

  // Shared memory must outlive the copies that read it.
  __device__ void finish() const {
    if (thread == 0) cute::tma_store_wait<0>();
  }

  __device__ void sync() const {
    compiler_fence();
    cutlass::arch::NamedBarrier::sync(128, consumer);
    compiler_fence();
  }

  __device__ void next_buffer() { buffer = (buffer + 1) % C::kStoreBuffers; }

  // The 16 bytes `chunk` of a line of the present buffer.
  __device__ char* slot(int line, int chunk) const { return slot_of(consumer, line, chunk); }

  __device__ char* slot_of(int owner, int line, int chunk) const {
    return s.staging[owner][buffer] + line * kLineBytes + (chunk ^ line % 8) * 16;
  }

  // Puts the rows from `first` on into the present buffer.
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
        const int half = lane / 8 % 2, chunk = C::kGate == Gate::Interleaved ? 4 * half + warp : 2 * warp + half;
        char* target = slot(row + lane % 8 + lane / 16 * 8, chunk);
        cute::SM90_U16x8_STSM_T::copy(r.x, r.y, r.z, r.w, *reinterpret_cast<cute::uint128_t*>(target));
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int line = warp / 2 * kChunkRows + row + i / 4 * 8 + lane % 4 * 2 + i % 2;
          const int col = warp % 2 * 16 + i / 2 % 2 * 8 + lane / 4;
          reinterpret_cast<float*>(slot(line, col / 4))[col % 4] = values[i];
        }
      }
    }
  }

 private:
  __device__ void send(const TensorMap& map, const Work& work, int first, int col, bool accumulate) const {
    int y = work.row + first, z = work.group;
    if constexpr (C::kRagged == Ragged::Rows) {
      // The map's last two axes both step by one row, from a base kChunkRows before the tensor, and the inner one ends
      // at kChunkRows. Starting `valid` short of that end makes the hardware drop the rows of the next group.
      const int valid = min(kChunkRows, work.rows - first);
      z = y + valid;
      y = kChunkRows - valid;
    }
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const char* source = slot(box * kChunkRows, 0);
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
