// The mma kernel's epilogues. A lane holds adjacent columns of each of its rows, so it writes them from its registers.
#pragma once

#include "activation_grad.cuh"
#include "mma/params.cuh"
#include "vectors.cuh"

namespace moe_gemm {

// Calls visit(octet, i, row) for each of the lane's rows that the tile has.
template <class C, class Visit>
CUTLASS_DEVICE void for_each_row(const MmaTile& tile, Visit visit) {
#pragma unroll
  for (int n = 0; n < 2 * C::kOctets; ++n)
    if (const int row = Position<C>::row(n / 2, n % 2); row < tile.rows) visit(n / 2, n % 2, tile.row + row);
}

// The explicit roundings in these two keep the compiler from fusing them in one tile shape and not in another.
template <class C>
CUTLASS_DEVICE void apply_topk_weights(const MmaParams& p, const MmaTile& tile, TileSums<C>& sums) {
  if (!p.topk_weights) return;
#pragma unroll
  for (int n = 0; n < 2 * C::kOctets; ++n) {
    const int row = tile.row + min(Position<C>::row(n / 2, n % 2), tile.rows - 1);
    const float weight = p.topk_weights.at<typename C::Output>(row);
#pragma unroll
    for (int place = 0; place < C::kPlaces; ++place)
      sums.at(place, n / 2, n % 2) = __fmul_rn(sums.at(place, n / 2, n % 2), weight);
  }
}

template <class C>
CUTLASS_DEVICE void add_biases(const MmaParams& p, const MmaTile& tile, TileSums<C>& sums) {
  if (!p.a[0].bias.data) return;
#pragma unroll
  for (int place = 0; place < C::kPlaces; ++place) {
    const int col = tile.col + Position<C>::column(place);
    const float bias = float(C::Output::bitcast(p.a[Position<C>::part(place)].bias.at(tile.group, 0, col)));
#pragma unroll
    for (int n = 0; n < 2 * C::kOctets; ++n)
      sums.at(place, n / 2, n % 2) = __fadd_rn(sums.at(place, n / 2, n % 2), bias);
  }
}

// Writes one of a lane's rows of sums.
template <class C, class T>
__device__ void store_sums(T* target, const TileSums<C>& sums, int octet, int i) {
  constexpr int kCount = sizeof(T) == 4 ? 4 : C::kPlaces;
#pragma unroll
  for (int first = 0; first < C::kPlaces; first += kCount) {
    Floats<kCount> values;
#pragma unroll
    for (int place = 0; place < kCount; ++place) values[place] = sums.at(first + place, octet, i);
    store_row(target + first, values);
  }
}

// For wgrad: stores the sums as they are, or adds them to an FP32 result. A segment's go to its scratch memory.
template <class C>
CUTLASS_DEVICE void plain_epilogue(const MmaParams& p, const MmaTile& tile, TileSums<C>& sums) {
  using Output = typename C::Output;
  const int col = tile.col + Position<C>::column(0), first_row = tile.row, rows = tile.rows;
  if (col >= p.cols || (p.accumulate && tile.reduced.rows == 0)) return;
  if (tile.group >= p.plan.groups) {
    const Matrix own = p.segments.sums_of(tile.group - p.plan.groups, p.rows, p.cols);
    return for_each_row<C>(tile,
                           [&](int octet, int i, int row) { store_sums(own.at<float>(row, col), sums, octet, i); });
  }
  const Matrix out = {p.out.data + tile.group * p.out_group_bytes, p.out.row_bytes};
  // A load cannot pass a store, so those of several rows come first. Those of all rows would spill registers.
  constexpr int kBatch = 4;
#pragma unroll
  for (int first = 0; first < 2 * C::kOctets; first += kBatch) {
#pragma unroll
    for (int n = first; n < first + kBatch; ++n) {
      const int row = Position<C>::row(n / 2, n % 2);
      if constexpr (sizeof(Output) == 4) {
        const float4* old = reinterpret_cast<const float4*>(out.at<float>(first_row + row, col));
        const bool adds = p.accumulate && row < rows;
        const float4 low = adds ? old[0] : float4{}, high = adds ? old[1] : float4{};
        const float terms[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
        for (int place = 0; place < C::kPlaces; ++place) sums.at(place, n / 2, n % 2) += terms[place];
      }
    }
#pragma unroll
    for (int n = first; n < first + kBatch; ++n)
      if (const int row = Position<C>::row(n / 2, n % 2); row < rows)
        store_sums(out.at<Output>(first_row + row, col), sums, n / 2, n % 2);
  }
}

// Stores (product + bias) * topk_weights.
template <class C>
CUTLASS_DEVICE void linear_epilogue(const MmaParams& p, const MmaTile& tile, TileSums<C>& sums) {
  const int col = tile.col + Position<C>::column(0);
  if (col >= p.cols) return;
  add_biases(p, tile, sums), apply_topk_weights(p, tile, sums);
  for_each_row<C>(
      tile, [&](int octet, int i, int row) { store_sums(p.out.at<typename C::Output>(row, col), sums, octet, i); });
}

// Stores activation(product * topk_weights + bias). For training it also stores the pre-activations.
template <class C>
CUTLASS_DEVICE void activation_epilogue(const MmaParams& p, const MmaTile& tile, TileSums<C>& sums) {
  using Output = typename C::Output;
  constexpr int kParts = Position<C>::kParts, kCols = C::kPlaces / kParts;
  static_assert(C::kGated == C::Activation::kGated);
  const int col = tile.col + Position<C>::column(0);
  if (col >= p.cols) return;
  apply_topk_weights(p, tile, sums), add_biases(p, tile, sums);
  for_each_row<C>(tile, [&](int octet, int i, int row) {
    Floats<kCols> parts[kParts], results;
#pragma unroll
    for (int place = 0; place < C::kPlaces; ++place) parts[place % kParts][place / kParts] = sums.at(place, octet, i);
#pragma unroll
    for (int c = 0; c < kCols; ++c)
      results[c] = C::Activation::evaluate(p.activation, parts[0][c], parts[kParts - 1][c]).value;
    store_row(p.out.at<Output>(row, col), results);
    if (!p.preactivation.data) return;
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      store_row(p.preactivation.at<Output>(row, part * p.cols + col), parts[part]);
  });
}

// Goes back through the activation, whose gradient the sums are; see activation_grad.cuh.
template <class C>
CUTLASS_DEVICE void backward_epilogue(const MmaParams& p, const MmaTile& tile, const TileSums<C>& sums) {
  using Output = typename C::Output;
  constexpr int kParts = C::Activation::kGated ? 2 : 1;
  const int col = tile.col + Position<C>::column(0);
  if (col / C::kWarpRowsOfA * C::kWarpRowsOfA >= p.cols) return;
  // A lane with no row or column of its own loads a neighbour's, so that no branch delays the loads.
  struct Saved {
    uint4 parts[kParts];
    float topk_weight;
  };
  const auto load = [&](int n) {
    const int row = tile.row + min(Position<C>::row(n / 2, n % 2), tile.rows - 1);
    Saved saved;
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      saved.parts[part] =
          *reinterpret_cast<const uint4*>(p.preactivation.at<Output>(row, part * p.cols + min(col, p.cols - 8)));
    saved.topk_weight = p.topk_weights ? p.topk_weights.at<Output>(row) : 1;
    return saved;
  };
  Saved next = load(0);
#pragma unroll
  for (int n = 0; n < 2 * C::kOctets; ++n) {
    if (Position<C>::first_row() + Position<C>::octet_offset(n / 2) >= tile.rows) break;
    const Saved saved = next;
    if (n + 1 < 2 * C::kOctets) next = load(n + 1);
    const int row = tile.row + Position<C>::row(n / 2, n % 2);
    const bool is_live = row < tile.row + tile.rows;
    Floats<C::kPlaces> grad;
#pragma unroll
    for (int place = 0; place < C::kPlaces; ++place) grad[place] = sums.at(place, n / 2, n % 2);
    float sum = 0;
    if (is_live && col < p.cols) {
      const ActivationGrads grads = differentiate<C>(p.activation, grad, saved.parts, saved.topk_weight);
      GradTargets<C>(p, row, col).store_if(true, p, grads);
      sum = grads.topk_weight_grad;
    }
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    if (p.topk_weight_grads && is_live && lane_index() < 4)
      p.topk_weight_grads[int64_t(col / C::kWarpRowsOfA) * p.rows + row] = sum;
  }
}

// Asks L2 for the pre-activations that backward_epilogue will read, so that they arrive while the main loop runs.
template <class C>
__device__ void prefetch_preactivations(const MmaParams& p, const MmaTile& tile) {
  constexpr int kParts = C::Activation::kGated ? 2 : 1, kPerRow = kParts * C::kColWarps;
  for (int i = threadIdx.x; i < tile.rows * kPerRow; i += C::kThreads) {
    const int col = tile.col + i % C::kColWarps * C::kWarpRowsOfA, part = i / C::kColWarps % kParts;
    if (col < p.cols)
      asm volatile(
          "prefetch.global.L2 [%0];" ::"l"(p.preactivation.at<uint16_t>(tile.row + i / kPerRow, part * p.cols + col)));
  }
}

}  // namespace moe_gemm
