// Single instructions of sm_80 and later that trade exactness or generality for issue slots.
#pragma once

#include "common/numbers.cuh"

namespace kg {

// Its error is relative, and at most 2^-11.
inline float hardware_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// As Fp16::pack, but what is too large becomes the largest finite value. NaN stays NaN.
inline u32 pack_finite_fp16(float first, float second) {
  u32 pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// __byte_perm(word, 0, picks), without its masking of picks that are not constant.
inline u32 picked_bytes(u32 word, u32 picks) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(picks));
  return word;
}

// Two bf16 values times 2^kExponent.
template <int kExponent>
u32 scale_bf16_pair(u32 pair) {
  constexpr u32 kFactors = ((127 + kExponent) << 7) * 0x10001U;
  constexpr u32 kNegativeZeros = 0x80008000U;
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(kFactors), "r"(kNegativeZeros));
  return pair;
}

}  // namespace kg
