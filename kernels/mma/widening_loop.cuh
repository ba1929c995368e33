// The main loop for FP8 and 4-bit weights, which become 16-bit fragments in registers.
//
// Of each run, a lane takes 16 consecutive k, which share one scale. That is not the order in which an MMA takes its
// fragments, but a dot product takes its terms in any order, so long as the tokens follow it too.
#pragma once

#include "formats/e4m3.cuh"
#include "mma/loads.cuh"
#include "mma_sync.cuh"

namespace moe_gemm {

// Finds a lane's items in the rings of one field (see ItemRing).
template <class C, class Ring>
class RingReader {
  static constexpr uint32_t kEachByte = 0x01010101;
  const char* first_ring;
  uint32_t starts = 0;  // for each place, a byte: where its row starts in its ring

 public:
  __device__ RingReader(const MmaParams& p, const MmaTile& tile, const char* rings, GroupField PackedScales::* field)
      : first_ring(rings + (threadIdx.x / 32 * C::kWarpRowsOfA + lane_index() / 4) * Ring::kPitch) {
#pragma unroll
    for (int place = 0; place < C::kPlaces; ++place) {
      const int col = tile.col + Position<C>::column(place);
      const char* start = row_start(p.a[Position<C>::part(place)].scales.*field, tile.group, col);
      starts |= uint32_t(reinterpret_cast<uintptr_t>(start) % Ring::kBytes) << place * 8;
    }
  }

  __device__ uint32_t read(int place, int k) const {
    using Item = cute::conditional_t<Ring::kItemBytes == 2, uint16_t, uint8_t>;
    const uint32_t bytes =
        starts + unsigned(Ring::byte_of(k)) % Ring::kBytes * kEachByte & (Ring::kBytes - 1) * kEachByte;
    return *reinterpret_cast<const Item*>(first_ring + __byte_perm(bytes, 0, 0x4440 + place) +
                                          8 * place * Ring::kPitch);
  }
};

// One run of one warp: a lane's 16 weights for each of its places.
template <class C>
class Run {
  using S = Stages<C>;
  using Element = typename C::Element;
  using Decoder = typename C::Decoder;
  using Codes = cute::conditional_t<C::kBits == 8, uint4, uint2>;
  static constexpr int kPairs = 8;

  const char* stage;
  const int run;
  uint32_t weights[C::kPlaces][kPairs];
  float factors[C::kPlaces];  // what each place's products need, if C::kScalesProducts

  __device__ Codes read_codes(int place) const {
    const unsigned start = S::A::offset(Position<C>::first_row_of_a(), lane_index() % 4 * sizeof(Codes));
    return *reinterpret_cast<const Codes*>(S::A::after(stage, start, place, 4 * sizeof(Codes) * run));
  }

  struct Coded {
    uint2 codes;
    uint32_t scale, zero;
  };

  template <class Chosen>
  CUTLASS_DEVICE void decode_as(const Coded (&places)[C::kPlaces]) {
#pragma unroll
    for (int place = 0; place < C::kPlaces; ++place) {
      const Coded& coded = places[place];
      const float normalizer = normalizer_of_row<Decoder>(coded.scale);
      const Chosen decoder(coded.scale, coded.zero, normalizer);
      const Pairs low = decoder.decode(coded.codes.x), high = decoder.decode(coded.codes.y);
#pragma unroll
      for (int i = 0; i < 4; ++i) weights[place][i] = low.bits[i], weights[place][4 + i] = high.bits[i];
      factors[place] = inverse_of_power(normalizer);
    }
  }

  __device__ void read_tokens(int octet, uint32_t (&pairs)[kPairs]) const {
    const unsigned start = S::B::offset(lane_index() / 4, lane_index() % 4 * 32);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4 v =
          *reinterpret_cast<const uint4*>(S::B::after(stage + S::kB, start, 8 * octet, 2 * kRun * run + 16 * i));
      pairs[4 * i] = v.x, pairs[4 * i + 1] = v.y, pairs[4 * i + 2] = v.z, pairs[4 * i + 3] = v.w;
    }
  }

  // Multiplies some octets, in independent chains of MMAs.
  template <int First, int Octets>
  CUTLASS_DEVICE void take_turn(TileSums<C>& sums) const {
    constexpr int kChains = Octets * C::kPlaces / 2;
    uint32_t tokens[Octets][kPairs];
#pragma unroll
    for (int i = 0; i < Octets; ++i) read_tokens(First + i, tokens[i]);
    float products[kChains][4] = {};
#pragma unroll
    for (int n = 0; n < kPairs / 2 * kChains; ++n) {
      const int pair = n / kChains * 2, chain = n % kChains, octet = chain % Octets, place = chain / Octets * 2;
      mma<Element>(weights[place] + pair, weights[place + 1] + pair, tokens[octet] + pair,
                   C::kScalesProducts ? products[chain] : sums.values[place / 2][First + octet]);
    }
#pragma unroll
    for (int n = 0; n < 4 * kChains * C::kScalesProducts; ++n) {
      const int chain = n / 4, place = chain / Octets * 2 + n % 4 / 2;
      float& sum = sums.at(place, First + chain % Octets, n % 2);
      sum = fmaf(products[chain][n % 4], factors[place], sum);
    }
  }

 public:
  __device__ Run(const char* stage, int run) : stage(stage), run(run) {}

  CUTLASS_DEVICE void widen() {
    const float* block_scales = reinterpret_cast<const float*>(stage + S::kScales);
#pragma unroll
    for (int place = 0; place < C::kPlaces; ++place) {
      const uint4 v = read_codes(place);
      const uint32_t words[] = {v.x, v.y, v.z, v.w};
#pragma unroll
      for (int i = 0; i < kPairs; ++i) weights[place][i] = E4m3<Element>::widen(words[i / 2], i % 2);
      weights[place][kPairs - 1] |= E4m3<Element>::nan_bits(v);
      if (C::kScalesByBlock) factors[place] = block_scales[threadIdx.x / 4 * 2 + Position<C>::part(place)];
    }
  }

  template <class ScaleReader, class ZeroReader>
  CUTLASS_DEVICE void decode(const ScaleReader& scales, const ZeroReader& zeros, int step_k) {
    const int k = step_k + run * kRun + lane_index() % 4 * 16;
    Coded places[C::kPlaces];
    uint32_t largest = 0;
#pragma unroll
    for (int place = 0; place < C::kPlaces; ++place) {
      places[place] = {read_codes(place), scales.read(place, k), C::Stored::kHasZeros ? zeros.read(place, k) : 0};
      largest = max(largest, places[place].scale);
    }
    using Shortcut = typename Decoder::Shortcut;  // It gives the same bits.
    if constexpr (!cute::is_same_v<Shortcut, Decoder>) {
      if (__builtin_expect(!__any_sync(kWholeWarp, Shortcut::too_large(largest)), true))
        return decode_as<Shortcut>(places);
    }
    decode_as<Decoder>(places);
  }

  // A long turn hides more of its loads' latency. But ptxas computes all of a turn's products before it scales any, and
  // those of a long one would spill.
  template <int First = 0>
  CUTLASS_DEVICE void multiply(int rows, TileSums<C>& sums) const {
    constexpr int kStep = C::kOctetStep, kLong = C::kOctets >= 8 && !C::kScalesProducts ? 2 * kStep : kStep;
    if (kLong > kStep && rows <= 8 * (First + kStep)) return take_turn<First, kStep>(sums);
    take_turn<First, kLong>(sums);
    if constexpr (First + kLong < C::kOctets) {
      if (rows > 8 * (First + kLong)) multiply<First + kLong>(rows, sums);
    }
  }
};

// Multiplies the sums by what widening left out of each row of weights.
template <class C>
CUTLASS_DEVICE void apply_row_scales(const MmaParams& p, const MmaTile& tile, TileSums<C>& sums) {
#pragma unroll
  for (int place = 0; place < C::kPlaces; ++place) {
    const PackedScales& s = p.a[Position<C>::part(place)].scales;
    const int col = min(tile.col + Position<C>::column(place), p.cols - 1);
    float factor;
    if constexpr (C::kBits == 8) {
      factor =
          E4m3<typename C::Element>::kSumFactor * (C::kScalesByBlock ? 1 : *s.global_scale.of_row<1>(tile.group, col));
    } else {
      const bool is_scaled = C::Decoder::kHasGlobalScale && s.global_scale.data;
      factor = C::Decoder::kSumFactor * (is_scaled ? *s.global_scale.of_row(tile.group, col, s.rows_per_global) : 1);
    }
    // The explicit rounding keeps the compiler from fusing this with what follows in one tile shape and not in another.
#pragma unroll
    for (int n = 0; n < 2 * C::kOctets; ++n) {
      float& sum = sums.at(place, n / 2, n % 2);
      sum = __fmul_rn(sum, factor);
    }
  }
}

template <class C>
CUTLASS_DEVICE void widening_loop(const MmaParams& p, const Stages<C>& shared, Loader<C>& loader, const MmaTile& tile,
                                  TileSums<C>& sums) {
  const RingReader<C, typename Stages<C>::Scales> scales(p, tile, shared.rings, &PackedScales::scales);
  const RingReader<C, typename Stages<C>::Zeros> zeros(p, tile, shared.rings + Stages<C>::kZeros, &PackedScales::zeros);
  const int rows = tile.rows;
#pragma unroll 1
  for (int k = 0, stage = 0; k < p.depth; k += C::kDepth, stage = loader.next(stage)) {
    loader.wait(stage);
    loader.issue(tile);
#pragma unroll
    for (int number = 0; number < C::kDepth / kRun; ++number) {
      // A run past the end would add only zeros, but a scale that is not finite would make them NaN in this tile alone.
      if (number > 0 && k + number * kRun >= p.depth) break;
      Run<C> run(shared.stages[stage], number);
      if constexpr (C::kBits == 4) {
        run.decode(scales, zeros, k);
      } else {
        run.widen();
      }
      run.multiply(rows, sums);
    }
  }
}

}  // namespace moe_gemm
