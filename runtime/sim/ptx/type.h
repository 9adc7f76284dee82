#pragma once

#include <string_view>

#include "runtime/sim/ptx/float_format.h"

namespace kernelgen::sim {

enum class Space : U8 { kGeneric, kGlobal, kConst, kShared, kLocal, kParam };

struct Type {
  enum class Kind : U8 { kPredicate, kBits, kUnsigned, kSigned, kFloat };

  std::string_view name;
  Kind kind;
  int bits;
  const FloatFormat* format = nullptr;
  int elements = 1;  // 2 for f16x2

  int bytes() const { return bits / 8; }
  int element_bits() const { return bits / elements; }
  bool is_signed() const { return kind == Kind::kSigned; }
  bool is_float() const { return kind == Kind::kFloat; }
  U64 element(U64 packed, int index) const { return packed >> (index * element_bits()) & low_bits(element_bits()); }
  // Fills the bits above this type's with its sign, or with zeros.
  U64 extend(U64 value) const {
    const U64 sign = is_signed() ? U64{1} << (bits - 1) : 0;
    return ((value & low_bits(bits)) ^ sign) - sign;
  }
};

// Takes the name without its dot; null if it names no type.
const Type* find_type(std::string_view name);

}  // namespace kernelgen::sim
