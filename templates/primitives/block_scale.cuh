// The scale that a block of values shares when it is stored as fp8.
#pragma once

#include "primitives/integers.cuh"

namespace kg {

// The least power of two that brings the block's largest magnitude, or 1e-4 if that is more, down to 448.
class BlockScale {
 public:
  // 448 is 1.75 x 2^8, so the exponent goes up just when the fraction is over 0.75.
  explicit BlockScale(float largest) : exponent_(((__float_as_uint(fmaxf(largest, 1e-4F)) + 0x1FFFFF) >> 23) - 8) {}

  float value() const { return __uint_as_float(exponent_ << 23); }
  float reciprocal() const { return __uint_as_float((254 - exponent_) << 23); }

 private:
  u32 exponent_;  // biased
};

}  // namespace kg
