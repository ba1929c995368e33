// Widens FP8 weights to the 16-bit fragments of an MMA, with integer instructions that every GPU has.
#pragma once

#include "formats/four_bit.cuh"

namespace moe_gemm {

template <class Element>
struct E4m3 {
  static constexpr float kSumFactor = kIsBf16<Element> ? 1 : 0x1p8f;  // The weights come out this much too small.

  // Returns the word's two low values, or its two high ones. They are exact, except that NaN becomes 480.
  __device__ static uint32_t widen(uint32_t word, bool high) {
    asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(high ? 0xb3a2 : 0x9180));  // extends the sign of each byte
    constexpr uint32_t kTwoToThe120 = 0x7b807b80;  // the difference of the exponents' biases
    return kIsBf16<Element> ? fma_pairs<bf16>(word << 4 & 0x87f087f0, kTwoToThe120) : word << 7 & 0xbf80bf80;
  }

  // Returns the bits that turn a widened pair into NaN if any of the 16 values is one, and otherwise zero.
  __device__ static uint32_t nan_bits(uint4 words) {
    // Adding one changes the sign of a NaN and of nothing else. Only a NaN can carry into the next byte.
    const auto carries = [](uint32_t word) { return (word + 0x01010101) ^ word; };
    return (carries(words.x) | carries(words.y) | carries(words.z) | carries(words.w)) & 0x80808080 ? 0x7fff : 0;
  }
};

}  // namespace moe_gemm
