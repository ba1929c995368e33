// The dynamic tile scheduler, which runs in one producer warp and feeds the block's queue of tiles (pipeline.cuh).
//
// A cluster's first tile is given by its index in the grid, and it claims later ones from an atomic counter in the
// plan. Tiles therefore start in index order, however much their durations differ. Neighbouring tiles share operands,
// so they run at about the same time and hit in L2.
#pragma once

#include "hopper/pipeline.cuh"

namespace moe_gemm {

// Maps a tile's index to its group, rows and columns. The whole warp calls find(), and the indices must increase from
// call to call, because the search through the plan only moves forwards.
template <class C>
class TileFinder {
  static constexpr int kClusterRows = C::kWidth * (C::kMulticast == Operand::A ? 2 : 1);
  // The most row tiles in a band; see tile_in_bands(). At this height, a wave of the widest tiles covers a roughly
  // square part of the output.
  static constexpr int kBand = 2048 / kClusterRows;
  const GemmParams& p;
  int window = 0;
  Problem lane_problem;  // each lane holds one of the 32 problems from `window` on
  int first_halved;      // the tiles from this index on are cut in two, and take two indices each

 public:
  int total;

  __device__ explicit TileFinder(const GemmParams& p) : p(p) {
    if constexpr (C::kRagged == Ragged::Rows) {
      load_window();
      total = p.plan.header()->token_tiles * p.col_tiles;
    } else {
      total = (p.segments.count + p.plan.groups) * div_up(p.rows, kClusterRows) * p.col_tiles;
    }
    // If the last wave would leave clusters idle, some of its tiles are cut in two by rows to occupy them.
    const unsigned clusters = gridDim.x / C::kCluster, last_wave = total % clusters;
    const int halved = C::kHalvesLastWave ? min(last_wave, clusters - last_wave) : 0;
    first_halved = total - halved;
    total += halved;
  }

  __device__ WorkTile find(int index) {
    if (index >= total) return {-1};
    const bool halved = C::kHalvesLastWave && index >= first_halved;
    const int tile = halved ? first_halved + (index - first_halved) / 2 : index;
    WorkTile work = C::kRagged == Ragged::Rows ? find_token_tile(tile) : find_wgrad_tile(tile);
    if (halved) take_half(work, (index - first_halved) % 2);
    if (work.rows == 0 || work.col * C::kTileCols >= p.cols) work.rows = work.steps = 0;
    if (work.multicast == Operand::A) take_half(work, cluster_rank<C>());
    work.col = (work.col + (work.multicast == Operand::B ? cluster_rank<C>() : 0)) * C::kTileCols;
    return work;
  }

 private:
  __device__ static void take_half(WorkTile& work, int half) {
    const int first = min(work.rows, div_up(work.rows, 2 * C::kWidthStep) * C::kWidthStep);
    work.rows = half ? work.rows - first : first;
    work.row += half * first;
  }

  // Entries past the last problem are uninitialised. That is harmless, because a real problem always matches first.
  __device__ void load_window() { lane_problem = p.plan.problems()[min(window + lane_index(), p.plan.groups - 1)]; }

  // Returns the row tile, and the cluster's first column tile.
  __device__ int2 rasterize(unsigned local, unsigned row_tiles) const {
    const int2 tile = tile_in_bands<kBand>(local, row_tiles, p.col_tiles);
    return make_int2(tile.x, tile.y * (C::kMulticast == Operand::B ? 2 : 1));
  }

  __device__ WorkTile find_token_tile(int index) {
    unsigned hits;
    while (!(hits = __ballot_sync(kWholeWarp, unsigned(lane_problem.tile_end) * p.col_tiles > unsigned(index)))) {
      window += 32;
      load_window();
    }
    const auto take = [&](int value) { return __shfl_sync(kWholeWarp, value, __ffs(hits) - 1); };
    const Problem problem = {take(lane_problem.group), take(lane_problem.start), take(lane_problem.rows),
                             take(lane_problem.tile_end)};
    const unsigned tiles = unsigned(problem.rows + p.plan.tile_rows - 1) / p.plan.tile_rows;
    const int2 tile = rasterize(index - (problem.tile_end - tiles) * p.col_tiles, tiles);
    // A group's rows are spread evenly over its tiles, which differ by at most kUnit rows. Full tiles followed by a
    // thin one take up to 35% longer.
    constexpr int kUnit = C::kWidthStep * (C::kMulticast == Operand::A ? 2 : 1);
    const unsigned units = div_up(problem.rows, kUnit);
    const int base = units / tiles, longer = units % tiles;
    int first = tile.x, count = 1, col = tile.y;
    Operand multicast = C::kMulticast;
    if constexpr (C::kSwitchesMulticast) {
      // Two row tiles of equal length make a 2 x 2 square of blocks' tiles, which two clusters share. If A is the
      // larger operand, each cluster takes a column of the square instead of a row, and so multicasts A.
      if (C::kTileCols > C::kWidth && (first | 1) < tiles && (first | 1) != longer)
        col += first % 2, first &= ~1, count = 2;
      // An odd last column tile has no neighbour to share B with, so there too the blocks split the rows and share A.
      if (count == 2 || (col + 1) * C::kTileCols >= p.cols) multicast = Operand::A;
    }
    const int row = (first * base + min(first, longer)) * kUnit;
    const int rows = min(count * (base + (first < longer)) * kUnit, problem.rows - row);
    return {problem.group, col, problem.start + row, rows, p.steps, multicast};
  }

  __device__ WorkTile find_wgrad_tile(int index) const {
    const unsigned row_tiles = div_up(p.rows, kClusterRows), per_group = row_tiles * p.col_tiles;
    const Summed summed = p.segments.summed_by(p.plan, index / per_group);
    if (summed.matrix < 0) return {};
    const int2 tile = rasterize(index % per_group, row_tiles);
    const int row = tile.x * kClusterRows, steps = div_up(summed.span.rows, C::kDepth);
    return {summed.matrix, tile.y, row, min(kClusterRows, p.rows - row), steps, C::kMulticast, summed.span};
  }
};

// Returns the cluster's next tile index to the whole warp, once its loaders have asked for it.
template <class C>
__device__ int claim_tile(const GemmParams& p, Shared<C>& s, int total, uint32_t phase) {
  const int clusters = gridDim.x / C::kCluster;
  int index = 0;
  if (lane_index() == 0) {
    if (cluster_rank<C>() == 0) {
      s.claim_request.wait(phase);
      // There is exactly one claim per tile, so the last claim wraps the counter to zero, ready for the next GEMM.
      index = clusters + atomicInc(&p.plan.header()->claimed_tiles, total - 1);
      if (C::kCluster > 1)
        cute::store_shared_remote(index, cute::cast_smem_ptr_to_uint(&s.mailbox),
                                  cute::cast_smem_ptr_to_uint(&s.mailbox_full), 1);
    } else {
      s.mailbox_full.arrive_and_expect_tx(sizeof(s.mailbox));
      s.mailbox_full.wait(phase);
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
  QueueState queue_state{1};
  const bool one_wave = finder.total <= gridDim.x / C::kCluster;
  int index = blockIdx.x / C::kCluster;
  for (uint32_t phase = 0;; phase ^= 1) {
    const WorkTile work = finder.find(index);
    if (lane_index() == 0) s.queue.push(queue_state, work);
    __syncwarp();
    if (work.group < 0) return;
    // The previous kernel may be a GEMM that shares this plan and is still using its counter.
    wait_for_previous_kernel();
    index = one_wave ? finder.total : claim_tile(p, s, finder.total, phase);
  }
}

}  // namespace moe_gemm
