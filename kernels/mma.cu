// The grouped GEMM for every GPU from SM80: one persistent kernel on cp.async, ldmatrix and mma.sync. NVRTC compiles a
// variant of it for each set of the macros that Config reads. Read mma/params.cuh first, which defines the terms.
//
// All of a block's warps load and multiply. The first steps of its next tile arrive while it writes out the last one.
// Every variant adds a row's terms in the same order, so a result's bits do not depend on the tile.
#include "cutlass_setup.cuh"

#include <cute/util/type_traits.hpp>

#include "formats/int4.cuh"
#include "formats/mxfp4.cuh"
#include "formats/nvfp4.cuh"
#include "mma/epilogues.cuh"
#include "mma/low_rank.cuh"
#include "mma/plain_loop.cuh"
#include "mma/scheduler.cuh"
#include "mma/widening_loop.cuh"
#include "zero_rows.cuh"

namespace moe_gemm {

enum class Epilogue { Plain, Linear, Activation, Backward };

template <class Decoder>
constexpr bool kNormalizes = Decoder::kNormalizes;
template <>
constexpr bool kNormalizes<void> = false;

// The compile-time description of a variant, which the templates in mma/ take as their parameter C.
struct Config {
  using Element = ELEMENT;  // of B, and of A once it is widened
  using Output = OUTPUT;
  using Activation = ACTIVATION;
  static constexpr Epilogue kEpilogue = Epilogue::EPILOGUE;
  static constexpr Ragged kRagged = kEpilogue == Epilogue::Plain ? Ragged::Depth : Ragged::Rows;
  static constexpr Major kMajorA = Major::MAJOR_A;
  static constexpr Gate kGate = Gate::GATE;
  static constexpr bool kGated = kGate != Gate::None;
  static constexpr int kPartsOfK = PARTS_OF_K;

  static constexpr int kBits = BITS;  // of a weight as it is stored
  using Stored = Storage<SCALE, GROUP, HAS_ZEROS>;
  using Decoder = DECODER<Element, Stored>;
  static constexpr bool kScalesByBlock = SCALES_BY_BLOCK;  // for FP8
  static constexpr bool kScalesEndMidVector = SCALES_END_MID_VECTOR;
  // Whether each run's products take a factor of their own on their way into the sums.
  static constexpr bool kScalesProducts = kScalesByBlock || kNormalizes<Decoder>;

  static constexpr int kPlaces = kBits == 16 ? 8 : 4, kWarpRowsOfA = 8 * kPlaces;
  static constexpr int kColWarps = COL_WARPS, kRowWarps = ROW_WARPS, kThreads = 32 * kColWarps * kRowWarps;
  static constexpr int kRowsOfA = kColWarps * kWarpRowsOfA, kTileCols = kRowsOfA / (kGated ? 2 : 1);
  static constexpr int kWidth = WIDTH, kOctets = kWidth / kRowWarps / 8;  // the most rows of B in a tile, and in a warp
  // A short tile skips its last octets, this many at a time.
  static constexpr int kOctetStep = kBits < 16 && kOctets == 2 ? 1 : 2, kWidthStep = 8 * kOctetStep * kRowWarps;
  static constexpr int kDepth = DEPTH, kStages = STAGES;

  static_assert(kStages >= 2 && kOctets * kPlaces <= 64 && (kBits == 16 || kRowWarps == 1));
  static_assert(kBits == 16 || (kMajorA == Major::K && kPartsOfK == 1 && kDepth % kRun == 0));
  static_assert(kGate != Gate::Interleaved || kMajorA == Major::MN,
                "rows of a K-major A can be split by their address");
};

static_assert(sizeof(Stages<Config>) == SHARED_BYTES);

// Runs the narrowest main loop that covers the tile's rows. The one that widens skips rows by itself.
template <class C, int Octets = C::kOctets>
CUTLASS_DEVICE void main_loop(const MmaParams& p, const Stages<C>& shared, Loader<C>& loader, const MmaTile& tile,
                              TileSums<C>& sums) {
  if constexpr (C::kBits < 16) {
    widening_loop<C>(p, shared, loader, tile, sums);
  } else {
    if constexpr (constexpr int kFewer = Octets - C::kOctetStep; kFewer > 0) {
      if (tile.rows <= 8 * kFewer * C::kRowWarps) return main_loop<C, kFewer>(p, shared, loader, tile, sums);
    }
    plain_loop<C, Octets>(shared, loader, tile, sums);
  }
}

template <class C>
CUTLASS_DEVICE void run_tiles(const MmaParams& p, Stages<C>& shared) {
  const MmaScheduler<C> scheduler(p, shared.queue);
  Loader<C> loader(p, shared);
  scheduler.publish_first();
  if (shared.queue.tiles[0].group >= 0) loader.start(shared.queue.tiles[0]);
  for (int turn = 0; shared.queue.tiles[turn].group >= 0; turn ^= 1) {
    const MmaTile &tile = shared.queue.tiles[turn], &next = shared.queue.tiles[turn ^ 1];
    // An early claim hides its latency. But wgrad's tiles differ in length, so one must not wait behind a long one.
    int claimed = C::kRagged == Ragged::Rows ? scheduler.claim() : 0;
    if constexpr (C::kEpilogue == Epilogue::Backward) prefetch_preactivations<C>(p, tile);
    TileSums<C> sums;
    main_loop<C>(p, shared, loader, tile, sums);
    if (C::kRagged == Ragged::Depth) claimed = scheduler.claim();
    loader.finish();
    // Every main loop has a barrier, so no thread is still in the epilogue of the tile that this replaces.
    scheduler.publish(claimed, turn ^ 1);
    if (next.group >= 0) loader.start(next);
    if constexpr (C::kBits < 16) apply_row_scales(p, tile, sums);
    if constexpr (C::kRagged == Ragged::Rows) add_low_rank(p, tile, sums);
    if constexpr (C::kEpilogue == Epilogue::Plain) plain_epilogue(p, tile, sums);
    if constexpr (C::kEpilogue == Epilogue::Linear) linear_epilogue(p, tile, sums);
    if constexpr (C::kEpilogue == Epilogue::Activation) activation_epilogue(p, tile, sums);
    if constexpr (C::kEpilogue == Epilogue::Backward) backward_epilogue(p, tile, sums);
  }
}

// It does not release the next kernel early. That one's first blocks would crowd onto the SMs that finish first.
// The bound gives ptxas the registers that so many blocks leave. Left alone, it would spill some to fit more blocks.
extern "C" __global__ void __launch_bounds__(Config::kThreads, BLOCKS) mma_gemm(const __grid_constant__ MmaParams p) {
  extern __shared__ __align__(128) char memory[];
  wait_for_previous_kernel();
  run_tiles(p, *reinterpret_cast<Stages<Config>*>(memory));
  if (Config::kEpilogue == Epilogue::Linear && p.zeroed.data && threadIdx.x < 32)
    zero_rows_in_no_group<Config::Output>(p);
}

}  // namespace moe_gemm
