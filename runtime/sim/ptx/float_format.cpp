#include "runtime/sim/ptx/float_format.h"

#include <cmath>

namespace kernelgen::sim {
namespace {

int least_exponent(const FloatFormat& format) { return 2 - (1 << (format.exponent_bits - 1)); }

bool shrinks_magnitude(Rounding rounding, bool negative) {
  return rounding == Rounding::kTowardZero || rounding == (negative ? Rounding::kUp : Rounding::kDown);
}

U64 shift_and_round(U64 significand, int shift, Rounding rounding, bool negative) {
  if (shift <= 0) return significand << -shift;
  const U64 kept = shift >= 64 ? 0 : significand >> shift;
  const U64 dropped = significand & low_bits(shift);
  if (dropped == 0 || shrinks_magnitude(rounding, negative)) return kept;
  if (rounding == Rounding::kUp || rounding == Rounding::kDown) return kept + 1;
  if (shift > 64) return kept;
  const U64 half = U64{1} << (shift - 1);
  const bool tie_goes_up = rounding == Rounding::kNearestAway || kept % 2 == 1;
  return kept + (dropped > half || (dropped == half && tie_goes_up) ? 1 : 0);
}

double power_of_two(int exponent) { return std::bit_cast<double>(static_cast<U64>(exponent + 1023) << 52); }

}  // namespace

double FloatFormat::decode(U64 bits) const {
  if (mantissa_bits == kDouble.mantissa_bits) return std::bit_cast<double>(bits);
  const U64 magnitude = bits & nan();
  const double sign = (bits & sign_bit()) != 0 ? -1 : 1;
  if (has_infinity && magnitude == infinity()) return sign * std::numeric_limits<double>::infinity();
  if (magnitude > largest()) return std::numeric_limits<double>::quiet_NaN();
  const int binade = std::max(static_cast<int>(magnitude >> mantissa_bits) - 1, 0);
  const U64 significand = magnitude - (static_cast<U64>(binade) << mantissa_bits);
  return sign * static_cast<double>(significand) * power_of_two(binade + least_exponent(*this) - mantissa_bits);
}

U64 FloatFormat::encode(double value, Rounding rounding, bool finite) const {
  if (std::isnan(value)) return nan();
  const bool negative = std::signbit(value);
  if (std::isinf(value)) return (negative ? sign_bit() : 0) | (finite ? largest() : largest() + 1);
  const U64 magnitude = std::bit_cast<U64>(value) & kDouble.nan();
  const int binade = std::max(static_cast<int>(magnitude >> 52) - 1, 0);
  return encode_scaled(negative, magnitude - (static_cast<U64>(binade) << 52), binade - 1074, rounding, finite);
}

U64 FloatFormat::encode_scaled(bool negative, U64 significand, int exponent, Rounding rounding, bool finite) const {
  const U64 sign = negative ? sign_bit() : 0;
  if (significand == 0) return sign;
  const int leading = std::max(63 - std::countl_zero(significand) + exponent, least_exponent(*this));
  const U64 kept = shift_and_round(significand, leading - mantissa_bits - exponent, rounding, negative);
  // The hidden bit, and a carry out of the mantissa, add themselves to the exponent field.
  const U64 magnitude = (static_cast<U64>(leading - least_exponent(*this)) << mantissa_bits) + kept;
  return sign | std::min(magnitude, finite || shrinks_magnitude(rounding, negative) ? largest() : largest() + 1);
}

}  // namespace kernelgen::sim
