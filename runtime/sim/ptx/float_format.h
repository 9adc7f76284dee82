#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "runtime/sim/lanes.h"

namespace kernelgen::sim {

enum class Rounding : U8 { kNearestEven, kTowardZero, kDown, kUp, kNearestAway };

// A binary floating-point format, with exact conversions in software.
struct FloatFormat {
  int exponent_bits;
  int mantissa_bits;
  bool has_infinity = true;

  U64 sign_bit() const { return U64{1} << (exponent_bits + mantissa_bits); }
  U64 nan() const { return sign_bit() - 1; }
  U64 infinity() const { return low_bits(exponent_bits) << mantissa_bits; }
  U64 largest() const { return (has_infinity ? infinity() : nan()) - 1; }
  U64 flush_subnormal(U64 bits) const { return (bits & infinity()) == 0 ? bits & sign_bit() : bits; }

  double decode(U64 bits) const;
  // With `finite`, what would be infinite becomes the largest finite value.
  U64 encode(double value, Rounding rounding = Rounding::kNearestEven, bool finite = false) const;
  // Rounds significand * 2^exponent.
  U64 encode_scaled(bool negative, U64 significand, int exponent, Rounding rounding, bool finite) const;
};

inline constexpr FloatFormat kDouble{11, 52};
inline constexpr FloatFormat kSingle{8, 23};
inline constexpr FloatFormat kTensorFloat{8, 10};
inline constexpr FloatFormat kHalf{5, 10};
inline constexpr FloatFormat kBfloat{8, 7};
inline constexpr FloatFormat kE5m2{5, 2};
inline constexpr FloatFormat kE4m3{4, 3, false};

// A GPU has one NaN, where hosts differ in the payloads that they pass on.
// The test is on the bits, since Clang drops isnan's choice after a square root.
inline float canonical(float value) {
  const int bits = std::bit_cast<int>(value);
  return std::bit_cast<float>((bits & 0x7fff'ffff) > 0x7f80'0000 ? 0x7fff'ffff : bits);
}
inline double canonical(double value) { return std::isnan(value) ? std::numeric_limits<double>::quiet_NaN() : value; }

// The conversions of inner loops, free of branches so that they vectorise. They ignore bits above the format's.

inline float bfloat_to_float(U32 bits) { return std::bit_cast<float>(bits << 16); }

inline float half_to_float(U32 bits) {
  const U32 magnitude = bits & 0x7fff;
  const U32 subnormal = std::bit_cast<U32>(static_cast<float>(static_cast<S32>(magnitude)) * 0x1p-24F);
  const U32 normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224U << 23 : 112U << 23);
  return std::bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

inline float e4m3_to_float(U32 bits) {
  const float value = half_to_float((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256;
  return (bits & 0x7f) == 0x7f ? std::numeric_limits<float>::quiet_NaN() : value;
}

inline U32 float_to_bfloat(float value) {
  const U32 bits = std::bit_cast<U32>(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline U32 float_to_half(float value) {
  const U32 bits = std::bit_cast<U32>(value);
  const U32 magnitude = bits & 0x7fff'ffff;
  // Adding one half leaves the subnormal's rounded mantissa in the sum's low bits.
  const U32 subnormal = std::bit_cast<U32>(std::bit_cast<float>(magnitude) + 0.5F) - std::bit_cast<U32>(0.5F);
  const U32 normal = (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const U32 rounded = magnitude < (113U << 23) ? subnormal : (normal < 0x7c00 ? normal : 0x7c00);
  return std::isnan(value) ? 0x7fff : rounded | (bits >> 16 & 0x8000);
}

}  // namespace kernelgen::sim
