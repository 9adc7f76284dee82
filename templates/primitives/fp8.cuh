// e4m3fn, in which 0x7F is NaN and nothing is infinite. sm_80 and sm_86 have no instructions for it.
#pragma once

#include "primitives/memory.cuh"
#include "primitives/numbers.cuh"

namespace kg {

struct alignas(8) EightCodes {
  u32 words[2];
};

// The two codes in the low or the high half of a word, exactly, as a pair of 16-bit values.
template <class Element>
u32 decode_fp8_pair(u32 word, int half) {
#if __CUDA_ARCH__ >= 890
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<u16>(word >> (16 * half))));
  return Element::kIsBf16 ? Bf16::pack(Fp16::first(pair), Fp16::second(pair)) : pair;
#else
  // A code shifted into place is the right number under another exponent bias, subnormals included.
  constexpr int kShift = Element::kIsBf16 ? 4 : 1;
  const u32 codes = __byte_perm(word, 0, half == 0 ? 0x1404 : 0x3424);
  const u32 magnitudes = (codes & 0x7F007F00U) >> kShift;
  // Only NaN carries when 1 is added; that bit then fills the top of the exponent.
  const u32 carries = (magnitudes + (0x01000100U >> kShift)) & (0x80008000U >> kShift);
  u32 pair = (codes & 0x80008000U) | (magnitudes + carries * ((1 << kShift) - 1));
  if constexpr (Element::kIsBf16) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x7B807B80U), "r"(0x80008000U));  // x 2^120 - 0
  } else {
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5C005C00U));  // x 2^8
  }
  return pair;
#endif
}

template <class Element>
Chunk decode_fp8(EightCodes codes) {
  Chunk values;
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) values.words[pair] = decode_fp8_pair<Element>(codes.words[pair / 2], pair % 2);
  return values;
}

// Rounds to the nearest, ties to even, and saturates at 448.
inline u32 encode_fp8_pair(float first, float second) {
#if __CUDA_ARCH__ >= 890
  u16 codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(second), "f"(first));
  return codes;
#else
  const auto encode = [](float value) -> u32 {
    if (value != value) return 0x7F;
    const float magnitude = fminf(fabsf(value), 448);
    const u32 bits = __float_as_uint(magnitude);
    const u32 normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
    // Floats near 2^14 are 2^-9 apart, as the subnormal codes are, so the addition does the rounding.
    const u32 subnormal = __float_as_uint(magnitude + 16384) & 0xF;
    return (magnitude < 0.015625F ? subnormal : normal) | (__float_as_uint(value) >> 24 & 0x80);
  };
  return encode(first) | encode(second) << 8;
#endif
}

inline EightCodes encode_fp8(const float (&values)[8]) {
  return {encode_fp8_pair(values[0], values[1]) | encode_fp8_pair(values[2], values[3]) << 16,
          encode_fp8_pair(values[4], values[5]) | encode_fp8_pair(values[6], values[7]) << 16};
}

inline EightCodes load_shared_codes(u32 address) { return __builtin_bit_cast(EightCodes, load_shared_pair(address)); }

}  // namespace kg
