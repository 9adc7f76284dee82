#pragma once

#include <cmath>

#include "runtime/sim/ptx/float_format.h"

// What the float instructions of all widths share.
namespace kernelgen::sim {

// The .ftz modifier.
template <class T>
class Flush {
 public:
  explicit Flush(bool enabled) : limit_(enabled ? std::numeric_limits<T>::min() : 0) {}
  T operator()(T value) const { return std::copysign(std::fabs(value) < limit_ ? T{0} : value, value); }

 private:
  T limit_;
};

// The .sat modifier. NaN gives zero.
template <class T>
T saturate(T value) {
  const T positive = value > 0 ? value : 0;
  return positive < 1 ? positive : 1;
}

// min and max put -0 below +0, and prefer a number to NaN unless told otherwise.
template <bool kMaximum, class T>
T extreme(T a, T b, bool prefer_nan) {
  using Bits = std::conditional_t<sizeof(T) == 8, U64, U32>;
  const Bits a_bits = std::bit_cast<Bits>(a);
  const Bits b_bits = std::bit_cast<Bits>(b);
  const T tie = std::bit_cast<T>(kMaximum ? a_bits & b_bits : a_bits | b_bits);
  const T strict = (kMaximum ? a > b : a < b) ? a : b;
  const T ordered = a == b ? tie : strict;
  const T number = std::isnan(b) ? a : ordered;
  const T nan = std::isnan(a) ? a : (std::isnan(b) ? b : ordered);
  return prefer_nan ? nan : number;
}

// The .xorsign.abs modifiers.
template <bool kMaximum, class T>
T extreme_magnitude(T a, T b, bool prefer_nan) {
  return extreme<kMaximum>(std::fabs(a), std::fabs(b), prefer_nan) * std::copysign(T{1}, a) * std::copysign(T{1}, b);
}

// Within one unit in the last place, the same on every host, and vectorised, none of which libm promises.
inline float power_of_two(float exponent) {
  const U32 magnitude = std::bit_cast<U32>(exponent) & 0x7fff'ffff;
  const float limited = std::copysign(std::bit_cast<float>(std::min(magnitude, std::bit_cast<U32>(151.0F))), exponent);
  const float whole = (limited + 0x1.8p23F) - 0x1.8p23F;
  const float x = limited - whole;
  // The Taylor series: ln(2)^n / n!.
  float sum = std::fma(1.5252734e-5F, x, 1.5403530e-4F);
  sum = std::fma(std::fma(std::fma(sum, x, 1.3333558e-3F), x, 9.6181291e-3F), x, 5.5504109e-2F);
  sum = std::fma(std::fma(std::fma(sum, x, 0.24022651F), x, 0.69314718F), x, 1.0F);
  // Two factors reach the subnormals and infinity.
  const S32 first = static_cast<S32>(whole) >> 1;
  const S32 second = static_cast<S32>(whole) - first;
  const float result = sum * std::bit_cast<float>((first + 127) << 23) * std::bit_cast<float>((second + 127) << 23);
  const U32 nan_bits = static_cast<U32>(static_cast<S32>(0x7f80'0000 - magnitude) >> 31);
  return std::bit_cast<float>(std::bit_cast<U32>(result) | nan_bits);
}

}  // namespace kernelgen::sim
