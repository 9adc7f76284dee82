// Interval arithmetic: each operation of arithmetic.cuh on ranges of values. A result holds all that the operation can
// give on its operands' values, and may hold more. The host includes these files too, to draw which tiles are skipped.
#pragma once

#include "expression/arithmetic.cuh"

namespace kg::expression {

struct Truth {
  bool always;
  bool ever;
};

inline Truth invert(Truth a) { return {!a.ever, !a.always}; }
inline Truth both(Truth a, Truth b) { return {a.always && b.always, a.ever && b.ever}; }
inline Truth either(Truth a, Truth b) { return {a.always || b.always, a.ever || b.ever}; }
inline Truth hull(Truth a, Truth b) { return {a.always && b.always, a.ever || b.ever}; }

// Both ends belong to it.
template <class T>
struct Range {
  T low;
  T high;
};

inline Truth exactly(bool value) { return {value, value}; }

template <class T>
Range<T> exactly(T value) {
  return {value, value};
}

// A float range that tells nothing has NaN at both ends, and these are written so that it decides no comparison.
template <class T>
Truth less(Range<T> a, Range<T> b) {
  const bool never = a.low >= b.high;
  return {a.high < b.low, !never};
}

template <class T>
Truth less_equal(Range<T> a, Range<T> b) {
  const bool never = a.low > b.high;
  return {a.high <= b.low, !never};
}

template <class T>
Truth equal(Range<T> a, Range<T> b) {
  return both(less_equal(a, b), less_equal(b, a));
}

template <class T>
T choose(Truth condition, T if_true, T if_false) {
  return hull(condition.ever ? if_true : if_false, condition.always ? if_true : if_false);
}

}  // namespace kg::expression
