#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace kernelgen {

// The values are stored in launch tables: add new ones at the end.
enum class DType : std::uint8_t { kBf16, kFp16, kFp32, kFp8E4m3, kInt32, kInt64, kUint8, kBool };

struct DTypeInfo {
  DType dtype;
  std::string_view name;
  int bytes;
  std::uint8_t dlpack_code;
};

inline constexpr std::array kDTypes = {
    DTypeInfo{DType::kBf16, "bf16", 2, 4},   DTypeInfo{DType::kFp16, "fp16", 2, 2},
    DTypeInfo{DType::kFp32, "fp32", 4, 2},   DTypeInfo{DType::kFp8E4m3, "fp8_e4m3", 1, 10},
    DTypeInfo{DType::kInt32, "int32", 4, 0}, DTypeInfo{DType::kInt64, "int64", 8, 0},
    DTypeInfo{DType::kUint8, "uint8", 1, 1}, DTypeInfo{DType::kBool, "bool", 1, 6},
};

constexpr const DTypeInfo& info_of(DType dtype) { return kDTypes[static_cast<std::size_t>(dtype)]; }
constexpr std::string_view name_of(DType dtype) { return info_of(dtype).name; }
constexpr int bytes_of(DType dtype) { return info_of(dtype).bytes; }

}  // namespace kernelgen
