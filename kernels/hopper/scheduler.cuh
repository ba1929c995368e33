// The scheduler warp. A cluster's first tile is fixed and it claims the others from a counter, so tiles start in index
// order however their lengths differ. Neighbours, which share operands, then meet in L2.
#pragma once

#include "hopper/pipeline.cuh"

namespace moe_gemm {

// Finds the tile with a given index. A whole warp calls it, with rising indices.
template <class C>
class TileFinder {
  static constexpr int kClusterRows = C::kWidth * (C::kMulticast == Operand::A ? 2 : 1);
  static constexpr int kBand = 2048 / kClusterRows;  // a wave of the widest tiles then covers a square
  const GemmParams& p;
  int window = 0;
  Problem mine;  // each lane holds one of the 32 problems from `window` on
  int whole;     // the tiles from here on are cut in two, and have two indices each

 public:
  int total;

  __device__ explicit TileFinder(const GemmParams& p) : p(p) {
    if constexpr (C::kRagged == Ragged::Rows) {
      load_window();
      total = p.plan.header()->token_tiles * p.col_tiles;
    } else {
      total = p.plan.groups * div_up(p.rows, kClusterRows) * p.col_tiles;
    }
    // Clusters that the last wave would leave idle take half of a tile's rows.
    const unsigned clusters = gridDim.x / C::kCluster, last_wave = total % clusters;
    const int halved = C::kHalvesLastWave ? min(last_wave, clusters - last_wave) : 0;
    whole = total - halved;
    total += halved;
  }

  __device__ Work find(int index) {
    if (index >= total) return {-1};
    const bool halved = C::kHalvesLastWave && index >= whole;
    const int tile = halved ? whole + (index - whole) / 2 : index;
    Work work = C::kRagged == Ragged::Rows ? find_token_tile(tile) : find_gradient_tile(tile);
    if (halved) take_half(work, (index - whole) % 2);
    if (work.rows == 0 || work.col * C::kTileCols >= p.cols) work.rows = work.steps = 0;
    if (work.multicast == Operand::A) take_half(work, cluster_rank<C>());
    work.col = (work.col + (work.multicast == Operand::B ? cluster_rank<C>() : 0)) * C::kTileCols;
    return work;
  }

 private:
  __device__ static void take_half(Work& work, int half) {
    const int first = min(work.rows, div_up(work.rows, 2 * C::kWidthStep) * C::kWidthStep);
    work.rows = half ? work.rows - first : first;
    work.row += half * first;
  }

  // Entries past the last problem hold junk, but a real one always matches first.
  __device__ void load_window() { mine = p.plan.problems()[min(window + lane_index(), p.plan.groups - 1)]; }

  // Bands of row tiles sweep the columns together, which keeps a wave's operands few. Returns the row tile, and the
  // cluster's first column tile.
  __device__ int2 place(unsigned local, unsigned row_tiles) const {
    const unsigned bands = (row_tiles + kBand - 1) / kBand, height = (row_tiles + bands - 1) / bands;
    const unsigned first = local / (height * p.col_tiles) * height, in_band = local - first * p.col_tiles;
    const unsigned tiles = min(height, row_tiles - first);
    return make_int2(first + in_band % tiles, in_band / tiles * (C::kMulticast == Operand::B ? 2 : 1));
  }

  __device__ Work find_token_tile(int index) {
    unsigned hits;
    while (!(hits = __ballot_sync(kWholeWarp, unsigned(mine.tile_end) * p.col_tiles > unsigned(index)))) {
      window += 32;
      load_window();
    }
    const auto take = [&](int value) { return __shfl_sync(kWholeWarp, value, __ffs(hits) - 1); };
    const Problem problem = {take(mine.group), take(mine.start), take(mine.rows), take(mine.tile_end)};
    const unsigned tiles = unsigned(problem.rows + p.plan.tile_rows - 1) / p.plan.tile_rows;
    const int2 tile = place(index - (problem.tile_end - tiles) * p.col_tiles, tiles);
    // Tiles differ by one unit at most: full tiles plus a thin tail take up to 35% longer.
    constexpr int kUnit = C::kWidthStep * (C::kMulticast == Operand::A ? 2 : 1);
    const unsigned units = div_up(problem.rows, kUnit);
    const int base = units / tiles, longer = units % tiles;
    int first = tile.x, count = 1, col = tile.y;
    Operand multicast = C::kMulticast;
    if constexpr (C::kSwitchesMulticast) {
      // Two row tiles of equal length cover 2 x 2 blocks' tiles. Where A is the larger operand, they divide these by
      // columns instead.
      if (C::kTileCols > C::kWidth && (first | 1) < tiles && (first | 1) != longer)
        col += first % 2, first &= ~1, count = 2;
      // A last column tile has no partner.
      if (count == 2 || (col + 1) * C::kTileCols >= p.cols) multicast = Operand::A;
    }
    const int row = (first * base + min(first, longer)) * kUnit;
    const int rows = min(count * (base + (first < longer)) * kUnit, problem.rows - row);
    return {problem.group, col, problem.start + row, rows, p.steps, multicast};
  }

  __device__ Work find_gradient_tile(int index) const {
    const unsigned row_tiles = div_up(p.rows, kClusterRows), per_group = row_tiles * p.col_tiles;
    const int group = index / per_group;
    const Span reduced = p.plan.spans[group];
    const int2 tile = place(index % per_group, row_tiles);
    const int row = tile.x * kClusterRows, steps = div_up(reduced.rows, C::kDepth);
    return {group, tile.y, row, min(kClusterRows, p.rows - row), steps, C::kMulticast, reduced};
  }
};

// Returns the cluster's next tile index to the whole warp, once its loaders have asked for it.
template <class C>
__device__ int claim_tile(const GemmParams& p, Shared<C>& s, int total, uint32_t phase) {
  const int clusters = gridDim.x / C::kCluster;
  int index = 0;
  if (lane_index() == 0) {
    if (cluster_rank<C>() == 0) {
      s.request.wait(phase);
      // Each tile makes one claim, so the last one wraps the counter to zero for the next GEMM.
      index = clusters + atomicInc(&p.plan.header()->claimed_tiles, total - 1);
      if (C::kCluster > 1)
        cute::store_shared_remote(index, cute::cast_smem_ptr_to_uint(&s.mailbox), cute::cast_smem_ptr_to_uint(&s.mail),
                                  1);
    } else {
      s.mail.arrive_and_expect_tx(sizeof(s.mailbox));
      s.mail.wait(phase);
      compiler_fence();
      index = s.mailbox;
    }
  }
  return __shfl_sync(kWholeWarp, index, 0);
}

template <class C>
CUTLASS_DEVICE void run_scheduler(const GemmParams& p, Shared<C>& s) {
  if (!p.plan_is_old) wait_for_previous_kernel();
  TileFinder<C> finder(p);
  WorkCursor cursor{1};
  const bool one_wave = finder.total <= gridDim.x / C::kCluster;
  int index = blockIdx.x / C::kCluster;
  for (uint32_t phase = 0;; phase ^= 1) {
    const Work work = finder.find(index);
    if (lane_index() == 0) s.queue.push(cursor, work);
    __syncwarp();
    if (work.group < 0) return;
    wait_for_previous_kernel();  // which may use the same counter
    index = one_wave ? finder.total : claim_tile(p, s, finder.total, phase);
  }
}

}  // namespace moe_gemm
