// Element types and the fast fp32 functions.
#pragma once

#include "primitives/integers.cuh"

namespace kg {

inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;
inline constexpr float kLowestFloat = -3.4028234663852886e38F;

inline float minus_infinity() { return __uint_as_float(0xFF800000U); }

// 16-bit values live two to a register, the first in the low half.
struct Bf16 {
  static constexpr int kBytes = 2;
  static constexpr bool kIsBf16 = true;

  static float first(u32 pair) { return __uint_as_float(pair << 16); }
  static float second(u32 pair) { return __uint_as_float(pair & 0xFFFF0000U); }
  static u32 pack(float first, float second) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
  }
};

struct Fp16 {
  static constexpr int kBytes = 2;
  static constexpr bool kIsBf16 = false;

  static float first(u32 pair) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<u16>(pair)));
    return value;
  }
  static float second(u32 pair) { return first(pair >> 16); }
  static u32 pack(float first, float second) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
  }
};

struct Fp32 {
  static constexpr int kBytes = 4;
};

inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float fast_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace kg
