// Interval arithmetic on integers that wrap.
#pragma once

#include "expression/ranges.cuh"

namespace kg::expression {

using IntRange = Range<int>;

inline IntRange any_int() { return {kLowestInt, kHighestInt}; }
inline IntRange range_of(Span span) { return {span.begin, span.end - 1}; }
inline IntRange hull(IntRange a, IntRange b) { return {smaller(a.low, b.low), larger(a.high, b.high)}; }

// The low 32 bits of the values between two exact ends.
inline IntRange wrapped(i64 low, i64 high) {
  const IntRange ends{static_cast<int>(low), static_cast<int>(high)};
  return i64{ends.high} - ends.low == high - low ? ends : any_int();
}

// For an operation that rises or falls steadily in each operand.
template <class Exact>
IntRange between_corners(IntRange a, IntRange b, Exact exact) {
  const i64 corners[] = {exact(a.low, b.low), exact(a.low, b.high), exact(a.high, b.low), exact(a.high, b.high)};
  return wrapped(smaller(smaller(corners[0], corners[1]), smaller(corners[2], corners[3])),
                 larger(larger(corners[0], corners[1]), larger(corners[2], corners[3])));
}

inline i64 largest_magnitude(IntRange a) { return larger(-i64{a.low}, i64{a.high}); }

inline IntRange to_int(Truth a) { return {to_int(a.always), to_int(a.ever)}; }
inline IntRange add(IntRange a, IntRange b) { return wrapped(i64{a.low} + b.low, i64{a.high} + b.high); }
inline IntRange subtract(IntRange a, IntRange b) { return wrapped(i64{a.low} - b.high, i64{a.high} - b.low); }
inline IntRange negate(IntRange a) { return subtract(exactly(0), a); }
inline IntRange minimum(IntRange a, IntRange b) { return {smaller(a.low, b.low), smaller(a.high, b.high)}; }
inline IntRange maximum(IntRange a, IntRange b) { return {larger(a.low, b.low), larger(a.high, b.high)}; }

inline IntRange absolute(IntRange a) {
  return wrapped(larger<i64>(larger<i64>(a.low, -i64{a.high}), 0), largest_magnitude(a));
}

inline IntRange multiply(IntRange a, IntRange b) {
  return between_corners(a, b, [](int x, int y) { return i64{x} * y; });
}

inline IntRange divide(IntRange a, IntRange b) {
  if (b.low == 0 && b.high == 0) return b;
  if (b.low <= 0 && b.high >= 0) return wrapped(-largest_magnitude(a), largest_magnitude(a));
  return between_corners(a, b, [](int x, int y) { return y == -1 ? -i64{x} : i64{x / y}; });
}

inline IntRange modulo(IntRange a, IntRange b) {
  const i64 most = largest_magnitude(b) - 1;
  if (most <= 0) return exactly(0);
  if (b.low == b.high && a.low / b.low == a.high / b.low) return {a.low % b.low, a.high % b.low};
  return {static_cast<int>(clamped<i64>(a.low, -most, 0)), static_cast<int>(clamped<i64>(a.high, 0, most))};
}

}  // namespace kg::expression
