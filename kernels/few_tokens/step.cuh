// One step of one warp: it loads weights as checkpoints store them, straight into registers, and multiplies them.
//
// Four neighbouring lanes share a row, and each takes 16 consecutive bytes of it. That is not the order of k in which
// an MMA takes its fragments, but a dot product takes its terms in any order, so long as the tokens follow it too.
//
// Memory delivers a little faster if a load asks for 128 consecutive bytes. So with kWholeLines, the eight lanes of an
// even row and the next one load two pieces of the even row together, then those of the odd row, and swap halves.
// Aligned weights have an even number of rows.
#pragma once

#include "few_tokens/params.cuh"
#include "formats/e4m3.cuh"
#include "fp8.cuh"
#include "mma_sync.cuh"

namespace moe_gemm {

// As the MMA holds them: [2 * half + i] belongs to the lane's row in that half of a panel, and to token_of(i).
template <class C>
struct Sums {
  float values[C::kPanels][4] = {};
};

__device__ inline int token_of(int i) { return lane_index() % 4 * 2 + i % 2; }

__device__ inline bool has_odd_row() { return lane_index() / 4 % 2; }

// The lane's output column for one half of a panel. With a gate, the halves are a gate row and its up row.
template <class C>
__device__ int column_of(int first_col, int panel, int half) {
  return first_col + (C::kGated ? panel : 2 * panel + half) * 8 + lane_index() / 4;
}

template <class C>
__device__ const WeightPart& part_of(const FewTokensParams& p, int half) {
  return p.parts[C::kGated ? half : 0];
}

// Where the fields of a lane's rows lie within any expert. A row past the end repeats the last one.
template <class C>
struct RowOffsets {
  struct {
    uint32_t values, scales, zeros, factor;
  } of[C::kPanels][2];

  __device__ RowOffsets(const FewTokensParams& p, int first_col) {
#pragma unroll
    for (int i = 0; i < 2 * C::kPanels; ++i) {
      const WeightPart& part = part_of<C>(p, i % 2);
      const PackedScales& s = part.scales;
      const uint32_t row = min(column_of<C>(first_col, i / 2, i % 2), p.cols - 1);
      const uint32_t run = (s.global_scale.first_row + row * s.global_scale.row_step) / max(s.rows_per_global, 1);
      const uint32_t values =
          C::kWholeLines ? row / 2 * 2 * uint32_t(part.row_bytes) + 64 * has_odd_row() : row * uint32_t(part.row_bytes);
      of[i / 2][i % 2] = {values, row * uint32_t(s.scales.row_stride), row * uint32_t(s.zeros.row_stride),
                          run * uint32_t(s.global_scale.row_stride)};
    }
  }
};

// Loads weights if they are wanted. They are read once, so they should displace nothing in L1, and a neighbouring warp
// needs the bytes that follow. The load is not a read-only one, which ptxas would be free to move behind the PDL wait.
__device__ inline void stream(uint4& v, const char* address, bool wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0;\n"
      "@p ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
      : "l"(address), "r"(int(wanted)));
}

// Turns a lane's shares of the even and of the odd row into two pieces of its own row.
__device__ inline void swap_between_rows(uint4& first, uint4& second) {
  const auto swap = [](uint32_t& of_even, uint32_t& of_odd) {
    const uint32_t received = __shfl_xor_sync(kWholeWarp, has_odd_row() ? of_even : of_odd, 4);
    of_even = has_odd_row() ? received : of_even, of_odd = has_odd_row() ? of_odd : received;
  };
  swap(first.x, second.x), swap(first.y, second.y), swap(first.z, second.z), swap(first.w, second.w);
}

// Returns the address of an expert's part of a field, given the stride between experts.
template <class T>
__device__ const T* of_expert(const T* field, uint32_t expert, uint32_t stride) {
  return field + uint64_t(expert) * stride;
}

// Whatever lies past the end of a row is zero: weights, scales and tokens.
template <class C>
class Step {
  using Element = typename C::Element;
  using Stored = typename C::Stored;
  using Decoder = typename C::Decoder;
  static constexpr int kPairs = C::kLaneDepth / 2, kPieceDepth = 4 * C::kLaneDepth;
  // A lane's 32 codes have one scale, or two of a byte each.
  static constexpr int kLaneScales = Stored::kGroup == C::kLaneDepth / 2 ? 2 : 1;
  using ScaleBits = cute::conditional_t<kLaneScales * sizeof(typename Stored::Scale) == 2, uint16_t, uint8_t>;
  static constexpr int kPiecesPerFactor = C::kBits == 8 ? kScaleBlock / kPieceDepth : C::kPieces;
  static_assert(C::kPieces % kPiecesPerFactor == 0 && !(C::kWholeLines && C::kPieces % 2));

  struct Row {
    uint4 words[C::kPieces];
    uint32_t scales[C::kPieces], zeros[C::kPieces];
    float factors[C::kPieces / kPiecesPerFactor];  // FP8's scales, or NVFP4's global one
  } rows[C::kPanels][2];
  uint4 tokens[C::kPieces][kPairs / 4];
  const FewTokensParams& p;
  uint32_t k;  // the lane's first
  int left;    // the row's length from the step's start on

  __device__ bool exists(int piece) const { return int(k) < p.depth - piece * kPieceDepth; }

  // `number` counts from the start of the step's pass.
  __device__ void start(int number) {
    k = number * C::kStepDepth + lane_index() % 4 * C::kLaneDepth, left = p.depth - number * C::kStepDepth;
  }

  struct Load {
    const char* address;
    bool is_wanted;
  };

  // The load that fills a row's words[piece].
  __device__ Load load_of(const WeightPart& part, uint32_t expert, uint32_t row_offset, int piece) const {
    const char* values = of_expert(part.values, expert, part.group_bytes) + (row_offset + k / 2 * (C::kBits / 4));
    if (!C::kWholeLines) return {values + 64 * piece, exists(piece)};
    return {values + piece % 2 * uint32_t(part.row_bytes) + piece / 2 * 128, exists(piece / 2 * 2 + has_odd_row())};
  }

  __device__ static uint32_t group_of(uint32_t k) { return Stored::kGroup ? k / max(Stored::kGroup, 1) : 0; }

  // Writes a piece of a row as 16-bit pairs, and returns the factor that its sums must take.
  template <class Chosen>
  __device__ static float decode(const Row& row, int piece, uint32_t (&pairs)[kPairs]) {
    const uint4 vector = row.words[piece];
    const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
    const float factor = row.factors[piece / kPiecesPerFactor];
    if constexpr (C::kBits == 16) {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) pairs[i] = words[i];
      return 1;
    } else if constexpr (C::kBits == 8) {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) pairs[i] = E4m3<Element>::widen(words[i / 2], i % 2);
      pairs[kPairs - 1] |= E4m3<Element>::nan_bits(vector);
      return factor * E4m3<Element>::kSumFactor;
    } else {
      const float normalizer = normalizer_of_row<Decoder>(row.scales[piece]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t scale = kLaneScales == 2 ? row.scales[piece] >> i / 2 * 8 & 255 : row.scales[piece];
        const Pairs decoded = Chosen(scale, row.zeros[piece], normalizer).decode(words[i]);
#pragma unroll
        for (int j = 0; j < 4; ++j) pairs[4 * i + j] = decoded.bits[j];
      }
      return Decoder::kSumFactor * inverse_of_power(normalizer) * (Decoder::kHasGlobalScale ? factor : 1);
    }
  }

  template <class Chosen, class Add>
  __device__ void multiply_as(Add add) const {
#pragma unroll
    for (int piece = 0; piece < C::kPieces; ++piece) {
      if (piece > 0 && left <= piece * kPieceDepth) break;
      uint32_t token_pairs[kPairs];
#pragma unroll
      for (int i = 0; i < kPairs; i += 4) {
        uint4 v = tokens[piece][i / 4];
        // The first GEMM stores its results in the decoders' order.
        if (C::kBits == 4 && C::kIsFirst) v = in_decoded_order(v);
        token_pairs[i] = v.x, token_pairs[i + 1] = v.y, token_pairs[i + 2] = v.z, token_pairs[i + 3] = v.w;
      }
#pragma unroll
      for (int panel = 0; panel < C::kPanels; ++panel) {
        uint32_t pairs[2][kPairs];
        const float factors[] = {decode<Chosen>(rows[panel][0], piece, pairs[0]),
                                 decode<Chosen>(rows[panel][1], piece, pairs[1])};
        float products[4] = {};
#pragma unroll
        for (int i = 0; i < kPairs; i += 2) mma<Element>(pairs[0] + i, pairs[1] + i, token_pairs + i, products);
#pragma unroll
        for (int i = 0; i < 4; ++i) add(panel, i, products[i] * factors[i / 2]);
      }
    }
  }

 public:
  __device__ explicit Step(const FewTokensParams& p) : p(p) {}

  // Brings a step's weights into L2, without their scales. One lane asks for each 128 bytes; more would cost time.
  __device__ void prefetch_weights(const RowOffsets<C>& offsets, uint32_t expert, int number) {
    start(number);
    const bool asks = lane_index() % (C::kWholeLines ? 8 : 4) == 0;
#pragma unroll
    for (int i = 0; i < 2 * C::kPanels; ++i) {
#pragma unroll
      for (int piece = 0; piece < C::kPieces; piece += C::kWholeLines ? 1 : 2) {
        const Load load = load_of(part_of<C>(p, i % 2), expert, offsets.of[i / 2][i % 2].values, piece);
        if (asks && load.is_wanted) asm volatile("prefetch.global.L2 [%0];" ::"l"(load.address));
      }
    }
  }

  // Starts a step.
  __device__ void load_weights(const RowOffsets<C>& offsets, uint32_t expert, int number) {
    start(number);
#pragma unroll
    for (int i = 0; i < 2 * C::kPanels; ++i) {
      const WeightPart& part = part_of<C>(p, i % 2);
      const PackedScales& s = part.scales;
      const auto& offset = offsets.of[i / 2][i % 2];
      Row& row = rows[i / 2][i % 2] = {};
      const char* scales = of_expert(s.scales.data, expert, s.scales.group_stride) +
                           (offset.scales + group_of(k) * uint32_t(sizeof(typename Stored::Scale)));
      const char* zeros = of_expert(s.zeros.data, expert, s.zeros.group_stride) + (offset.zeros + group_of(k));
      const float* factors = of_expert(s.global_scale.data, expert, s.global_scale.group_stride);
#pragma unroll
      for (int piece = 0; piece < C::kPieces; ++piece) {
        const uint32_t group = group_of(piece * kPieceDepth);
        const Load load = load_of(part, expert, offset.values, piece);
        stream(row.words[piece], load.address, load.is_wanted);
        if (C::kBits == 4 && exists(piece))
          row.scales[piece] = *reinterpret_cast<const ScaleBits*>(scales + group * sizeof(typename Stored::Scale));
        if (Stored::kHasZeros && exists(piece)) row.zeros[piece] = uint8_t(zeros[group]);
        // The factor goes to sums that other lanes' weights are in, so a lane past the end needs it too.
        if (C::kBits == 8 && piece % kPiecesPerFactor == 0 && left > piece * kPieceDepth) {
          const uint32_t block = k / kScaleBlock + piece / kPiecesPerFactor;
          row.factors[piece / kPiecesPerFactor] = factors[offset.factor + block * uint32_t(s.global_scale.step_stride)];
        }
      }
      if constexpr (C::kBits == 4)
        row.factors[0] = Decoder::kHasGlobalScale && s.global_scale.data ? factors[offset.factor] : 1;
    }
  }

  // `row` is that of token lane / 4 in p.source. If it is -1, that token's products mean nothing.
  __device__ void load_tokens(int row) {
    const auto* source = reinterpret_cast<const uint4*>(p.source.data + (row * uint32_t(p.source.row_bytes) + 2 * k));
#pragma unroll
    for (int piece = 0; piece < C::kPieces; ++piece) {
#pragma unroll
      for (int i = 0; i < kPairs / 4; ++i)
        tokens[piece][i] = row >= 0 && exists(piece) ? source[piece * kPairs + i] : uint4{};
    }
  }

  // Calls add(panel, i, product) with terms of the lane's Sums.
  template <class Add>
  __device__ void multiply(Add add) {
    if constexpr (C::kWholeLines) {
#pragma unroll
      for (int piece = 0; piece < C::kPieces; piece += 2) {  // In the order of use, which saves registers.
#pragma unroll
        for (int i = 0; i < 2 * C::kPanels; ++i)
          swap_between_rows(rows[i / 2][i % 2].words[piece], rows[i / 2][i % 2].words[piece + 1]);
      }
    }
    if constexpr (C::kBits == 4) {
      using Shortcut = typename Decoder::Shortcut;
      if constexpr (!cute::is_same_v<Shortcut, Decoder>) {
        uint32_t largest = 0;
#pragma unroll
        for (int i = 0; i < 2 * C::kPanels; ++i)
          for (uint32_t scale : rows[i / 2][i % 2].scales) largest = max(largest, scale);
        if (__builtin_expect(!__any_sync(kWholeWarp, Shortcut::too_large(largest)), true))
          return multiply_as<Shortcut>(add);
      }
    }
    multiply_as<Decoder>(add);
  }
};

}  // namespace moe_gemm
