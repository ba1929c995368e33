// The epilogue of the layer's first backward GEMM, G = d_out w_out. It recomputes the activation H from the saved
// pre-activations, so the forward pass has to save neither H nor the experts' outputs.
// activation_grad.cuh has the arithmetic.
#pragma once

#include "activation_grad.cuh"
#include "hopper/epilogues.cuh"

namespace moe_gemm {

template <class C>
class BackwardEpilogue {
  using Output = typename C::Output;
  using Activation = typename C::Activation;
  static constexpr int kParts = Activation::kGated ? 2 : 1;
  static constexpr int kChunkRows = TileStore<C>::kChunkRows, kChunks = C::kWidth / kChunkRows;
  static constexpr int kPasses = kChunkRows / 16;  // a warpgroup covers 16 rows of 64 columns at a time
  static_assert(C::kWidth % kChunkRows == 0);
  static_assert(C::kStoreBuffers >= 2, "with one barrier per chunk, a buffer is still read while the next is filled");
  const GemmParams& p;
  const WorkTile& work;
  const int consumer, thread = threadIdx.x % 128;

  // What the forward pass saved for a thread's rows and columns of one chunk.
  struct Saved {
    uint4 parts[kPasses][kParts];
    uint32_t topk_weight_bits[kPasses];
  };

  __device__ Saved load(int chunk) const {
    const int col = atom_column<C>(work, consumer, chunk / kChunks) + thread % 8 * 8;
    Saved saved = {};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = chunk % kChunks * kChunkRows + 16 * pass + thread / 8;
      if (chunk == C::kAtoms * kChunks || row >= work.rows || col >= p.cols) continue;
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        saved.parts[pass][part] =
            *reinterpret_cast<const uint4*>(p.preactivation.at<Output>(work.row + row, part * p.cols + col));
      if (p.output_topk_weights) saved.topk_weight_bits[pass] = p.output_topk_weights.bits(work.row + row);
    }
    return saved;
  }

 public:
  // Prefetches the tile's pre-activations into L2, so that they arrive while the main loop runs.
  __device__ BackwardEpilogue(const GemmParams& p, const WorkTile& work, int consumer)
      : p(p), work(work), consumer(consumer) {
    for (int row = thread; row < work.rows; row += 128) {
#pragma unroll
      for (int i = 0; i < C::kAtoms * kParts; ++i)
        if (const int col = atom_column<C>(work, consumer, i / kParts); col < p.cols)
          asm volatile(
              "prefetch.global.L2 [%0];" ::"l"(p.preactivation.at<Output>(work.row + row, i % kParts * p.cols + col)));
    }
  }

  // Each chunk of rows passes through a staging buffer, after which a thread has eight adjacent columns of a row. The
  // loop over chunks is not unrolled. Only the staging needs constant register indices, and the loop around it gives
  // it those. Rounding all the sums first frees the registers in which the next chunk's inputs arrive meanwhile.
  CUTLASS_DEVICE void finish(Accumulators<C>& acc, TileStore<C>& store) const {
    uint4 packed[C::kAtoms * kChunks][kPasses];
    Saved next = load(0);
#pragma unroll
    for (int i = 0; i < C::kAtoms * C::kWidth / 16; ++i) {
      Floats<8> values;
#pragma unroll
      for (int j = 0; j < 8; ++j) values[j] = acc.sums[i / (C::kWidth / 16)][i % (C::kWidth / 16) * 8 + j];
      packed[i / kPasses][i % kPasses] = pack<Output>(values);
    }
#pragma unroll 1
    for (int chunk = 0; chunk < C::kAtoms * kChunks; ++chunk) {
      const int first = chunk % kChunks * kChunkRows, panel_col = atom_column<C>(work, consumer, chunk / kChunks);
      const Saved saved = next;
      next = load(chunk + 1);
      if (first >= work.rows || panel_col >= p.cols) continue;
      const int col = panel_col + thread % 8 * 8, row = work.row + first + thread / 8, end = work.row + work.rows;
#pragma unroll
      for (int i = 0; i < C::kAtoms * kChunks * kPasses; ++i)
        if (i / kPasses == chunk) store.stage_packed(i % kPasses * 16, packed[i / kPasses][i % kPasses]);
      store.sync();
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const bool live = row + 16 * pass < end;
        float sum = 0;
        if (live && col < p.cols) {
          const uint4 sums = *reinterpret_cast<const uint4*>(store.vector_address(thread / 8 + 16 * pass, thread % 8));
          const float topk_weight =
              p.output_topk_weights ? p.output_topk_weights.value<Output>(saved.topk_weight_bits[pass]) : 1;
          sum = differentiate<C>(p, row + 16 * pass, col, unpack<Output>(sums), saved.parts[pass], topk_weight);
        }
#pragma unroll
        for (int distance = 1; distance < 8; distance *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
        if (p.topk_weight_grads && live && thread % 8 == 0)
          p.topk_weight_grads[int64_t(panel_col / kPanelRows) * p.rows + row + 16 * pass] = sum;
      }
      store.next_buffer();
    }
  }
};

}  // namespace moe_gemm
