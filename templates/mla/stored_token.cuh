// Turns eight values of an `fp8_block` token into the spec's dtype.
#pragma once

#include "primitives/elements.cuh"
#include "primitives/fp8.cuh"

namespace kg::mla {

inline constexpr float kPastFp16 = 65536;

// The largest fp16 values round up to 2^16 when they are stored. Anything larger did not come from fp16, and overflows
// rather than being clipped in silence.
inline void keep_finite(float (&values)[8]) {
#pragma unroll
  for (float& value : values) value *= fabsf(value) == kPastFp16 ? 65504 / kPastFp16 : 1;
}

template <class Element>
Chunk widened_codes(EightCodes codes, float scale) {
  float values[8];
  widen<Fp16>(decode_fp8<Fp16>(codes), values);
#pragma unroll
  for (float& value : values) value *= scale;
  if (!Element::kIsBf16 && scale >= kPastFp16 / 448) keep_finite(values);
  return narrowed<Element>(values);
}

template <class Element>
Chunk converted_rope(const Chunk& stored) {
  if constexpr (Element::kIsBf16) return stored;
  float values[8];
  widen<Bf16>(stored, values);
  keep_finite(values);
  return narrowed<Element>(values);
}

}  // namespace kg::mla
