#include "runtime/sim/ptx/type.h"

namespace kernelgen::sim {
namespace {

using enum Type::Kind;

constexpr std::array kTypes = {
    Type{"pred", kPredicate, 1},
    Type{"b8", kBits, 8},
    Type{"b16", kBits, 16},
    Type{"b32", kBits, 32},
    Type{"b64", kBits, 64},
    Type{"u8", kUnsigned, 8},
    Type{"u16", kUnsigned, 16},
    Type{"u32", kUnsigned, 32},
    Type{"u64", kUnsigned, 64},
    Type{"s8", kSigned, 8},
    Type{"s16", kSigned, 16},
    Type{"s32", kSigned, 32},
    Type{"s64", kSigned, 64},
    Type{"f64", kFloat, 64, &kDouble},
    Type{"f32", kFloat, 32, &kSingle},
    Type{"f32x2", kFloat, 64, &kSingle, 2},
    Type{"tf32", kFloat, 32, &kTensorFloat},
    Type{"f16", kFloat, 16, &kHalf},
    Type{"f16x2", kFloat, 32, &kHalf, 2},
    Type{"bf16", kFloat, 16, &kBfloat},
    Type{"bf16x2", kFloat, 32, &kBfloat, 2},
    Type{"e4m3", kFloat, 8, &kE4m3},
    Type{"e4m3x2", kFloat, 16, &kE4m3, 2},
    Type{"e5m2x2", kFloat, 16, &kE5m2, 2},
};

}  // namespace

const Type* find_type(std::string_view name) {
  for (const Type& type : kTypes) {
    if (type.name == name) return &type;
  }
  return nullptr;
}

}  // namespace kernelgen::sim
