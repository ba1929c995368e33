// Quantises a batch of matrices. It is a job that any kernel's blocks can run, so that the routing launch can do it
// too.
#pragma once

#include "fp8.cuh"

namespace moe_gemm {

constexpr int kQuantizeThreads = 512;

struct QuantizeJob {
  const void* source;
  int64_t batch_stride, row_stride, col_stride;
  uint8_t* values;  // contiguous, as are the scales
  float* scales;
  int64_t scale_count;
  int rows, cols;
  int block_rows;  // 1 or 128, for blocks of 128 columns; 0 for a scale per row
  int aligned;     // whether 16 elements at a time can be loaded and stored as vectors
  int blocks;

  template <class T>
  __device__ void run(int64_t block) const {
    const int64_t thread = block * kQuantizeThreads + threadIdx.x;
    if (block_rows == 0) {
      if (thread / 32 < scale_count) whole_row<T>(thread / 32);
    } else if (block_rows == 1) {
      row_block<T>(thread / 8);
    } else {
      square_block<T>(block);
    }
  }

 private:
  // Rows count through the whole batch. Columns past the end read as zero.
  template <class T>
  __device__ const T* source_row(int64_t row) const {
    const int64_t batch = row < rows ? 0 : row / rows;
    return static_cast<const T*>(source) + batch * batch_stride + (row - batch * rows) * row_stride;
  }

  template <class T>
  __device__ Sixteen load(const T* row, int col) const {
    Sixteen result;
    if (aligned && col < cols) {
#pragma unroll
      for (int i = 0; i < sizeof(T); ++i) result.set_vector<T>(i, reinterpret_cast<const uint4*>(row + col)[i]);
    } else if (!aligned) {
#pragma unroll
      for (int i = 0; i < 16; ++i)
        if (col + i < cols) result.set(i, float(row[(col + i) * col_stride]));
    }
    return result;
  }

  __device__ void store(int64_t row, int col, uint4 bytes) const {
    uint8_t* target = values + row * cols + col;
    if (aligned && col < cols) {
      *reinterpret_cast<uint4*>(target) = bytes;
    } else if (!aligned) {
      const uint32_t words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
#pragma unroll
      for (int i = 0; i < 16; ++i)
        if (col + i < cols) target[i] = words[i / 4] >> i % 4 * 8;
    }
  }

  // By a warp, in two passes. The second finds the row in a cache.
  template <class T>
  __device__ void whole_row(int64_t row) const {
    const T* items = source_row<T>(row);
    float largest = 0;
#pragma unroll 2
    for (int col = lane_index() * 16; col < cols; col += 32 * 16) largest = fmaxf(largest, load(items, col).largest());
    const float scale = shared_scale<32>(largest);
    if (lane_index() == 0) scales[row] = scale;
    for (int col = lane_index() * 16; col < cols; col += 32 * 16) store(row, col, load(items, col).encode(scale));
  }

  // By eight lanes.
  template <class T>
  __device__ void row_block(int64_t index) const {
    const int per_row = div_up(cols, kScaleBlock);
    const int64_t row = index / per_row;
    const int col = index < scale_count ? int(index - row * per_row) * kScaleBlock + lane_index() % 8 * 16 : cols;
    const Sixteen items = load(source_row<T>(row), col);
    const float scale = shared_scale<8>(items.largest());
    if (index < scale_count && lane_index() % 8 == 0) scales[index] = scale;
    store(row, col, items.encode(scale));
  }

  // By the whole block, 64 rows at a time.
  template <class T>
  __device__ void square_block(int64_t index) const {
    __shared__ float warp_largest[kQuantizeThreads / 32];
    const int across = div_up(cols, kScaleBlock), down = div_up(rows, kScaleBlock);
    const int64_t first = index / across / down * rows;
    const int row = index / across % down * kScaleBlock + threadIdx.x / 8;
    const int col = index % across * kScaleBlock + threadIdx.x % 8 * 16;
    Sixteen items[2];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (row + 64 * i < rows) items[i] = load(source_row<T>(first + row + 64 * i), col);
    // Magnitudes order as their bits do.
    const uint32_t bits = __float_as_uint(fmaxf(items[0].largest(), items[1].largest()));
    const float largest = __uint_as_float(__reduce_max_sync(kWholeWarp, bits));
    if (lane_index() == 0) warp_largest[threadIdx.x / 32] = largest;
    __syncthreads();
    const float scale = shared_scale<kQuantizeThreads / 32>(warp_largest[lane_index() % (kQuantizeThreads / 32)]);
    if (threadIdx.x == 0) scales[index] = scale;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (row + 64 * i < rows) store(first + row + 64 * i, col, items[i].encode(scale));
  }
};

}  // namespace moe_gemm
