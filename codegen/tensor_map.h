#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace kernelgen {

inline constexpr std::size_t kTensorMapBytes = 128;  // its size, and its alignment
inline constexpr int kMappedAlignment = 16;          // of a mapped tensor's address and strides
inline constexpr std::int64_t kMaxMappedStride = (std::int64_t{1} << 40) - kMappedAlignment;

// A tensor map without its address, innermost dimension first. Elements out of bounds are read as zero.
struct TensorMapShape {
  int element_bytes;
  int rank;
  std::array<std::int64_t, 5> sizes;
  std::array<std::int64_t, 5> byte_strides;  // the first is ignored, and so is that of a dimension of size 1
  std::array<int, 5> box;                    // the elements that one copy moves
  int swizzle_bytes;                         // 0, 32, 64 or 128

  // Whether the driver can encode it. A planner must take another kernel if not.
  bool describable() const;

  bool operator==(const TensorMapShape&) const = default;
};

}  // namespace kernelgen
