// Finds a block's tiles. The first is given by the block's index, and it claims later ones from a counter in the plan.
// Tiles therefore start in index order, so those that share operands run at about the same time and meet in L2.
// With `takes_turns`, a block's next tile is instead one whole grid further on.
#pragma once

#include "mma/params.cuh"

namespace moe_gemm {

// Every thread of the block calls the public functions, and the first warp does the work.
template <class C>
class MmaScheduler {
  static constexpr int kBand = 2048 / C::kWidth;  // A wave of the widest tiles then covers about a square.
  const MmaParams& p;
  TileQueue& queue;

  __device__ MmaTile find_token_tile(int index, int& window) const {
    // Entries past the last problem are uninitialised. That is harmless, because a real problem always matches first.
    const Problem* problems = p.plan.problems();
    unsigned hits;
    for (;; window += 32) {
      const unsigned tile_end = problems[min(window + lane_index(), p.plan.groups - 1)].tile_end;
      if ((hits = __ballot_sync(kWholeWarp, tile_end * p.col_tiles > unsigned(index)))) break;
    }
    const Problem problem = problems[window + __ffs(hits) - 1];
    const unsigned tiles = unsigned(problem.rows + p.plan.tile_rows - 1) / p.plan.tile_rows;
    const int2 tile = tile_in_bands<kBand>(index - (problem.tile_end - tiles) * p.col_tiles, tiles, p.col_tiles);
    // A group's rows are spread evenly over its tiles, so that none is too thin to be worth reading its weights for.
    const unsigned units = div_up(problem.rows, C::kWidthStep);
    const int base = units / tiles, longer = units % tiles;
    const int row = (tile.x * base + min(tile.x, longer)) * C::kWidthStep;
    const int rows = min((base + (tile.x < longer)) * C::kWidthStep, problem.rows - row);
    return {problem.group, tile.y * C::kTileCols, problem.start + row, rows};
  }

  __device__ MmaTile find_wgrad_tile(int index) const {
    const unsigned row_tiles = div_up(p.rows, C::kWidth), per_group = row_tiles * p.col_tiles;
    const int2 tile = tile_in_bands<kBand>(index % per_group, row_tiles, p.col_tiles);
    const Summed summed = p.segments.summed_by(p.plan, index / per_group);
    if (summed.matrix < 0) return {};
    const int row = tile.x * C::kWidth;
    return {summed.matrix, tile.y * C::kTileCols, row, min(C::kWidth, p.rows - row), summed.span};
  }

  __device__ int total() const {
    if (C::kRagged == Ragged::Rows) return p.plan.header()->token_tiles * p.col_tiles;
    return (p.segments.count + p.plan.groups) * div_up(p.rows, C::kWidth) * p.col_tiles;
  }

  __device__ void find(int index, int turn, int window) const {
    const MmaTile tile = index >= total()              ? MmaTile{-1}
                         : C::kRagged == Ragged::Depth ? find_wgrad_tile(index)
                                                       : find_token_tile(index, window);
    __syncwarp();
    if (threadIdx.x == 0) queue.tiles[turn] = tile, queue.window = window, queue.index = index;
  }

 public:
  __device__ MmaScheduler(const MmaParams& p, TileQueue& queue) : p(p), queue(queue) {}

  // Returns, to the first thread, the index of a tile that no block has yet, less the number of blocks. There is one
  // claim for each tile that is run, so the last one wraps the counter to zero, ready for the next GEMM.
  __device__ int claim() const {
    if (threadIdx.x) return 0;
    return p.takes_turns ? queue.index : atomicInc(&p.plan.header()->claimed_tiles, total() - 1);
  }

  __device__ void publish_first() const {
    if (threadIdx.x < 32) find(blockIdx.x, 0, 0);
    __syncthreads();
  }

  // Puts a claimed tile in the queue, and waits for the whole block.
  __device__ void publish(int claimed, int turn) const {
    if (threadIdx.x < 32) find(gridDim.x + __shfl_sync(kWholeWarp, claimed, 0), turn, queue.window);
    __syncthreads();
  }
};

}  // namespace moe_gemm
