#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

#include "specs/dtype.h"

namespace kernelgen {

inline constexpr int kMaxRank = 4;
inline constexpr int kMaxTensors = 32;

// A tensor without its address. Equal layouts have equal bytes: dimensions past the rank are zero, and so is the
// stride of a dimension of size 1, which frameworks fill in as they please.
struct TensorLayout {
  DType dtype;
  std::uint8_t rank;  // 0 for a tensor that the call left out
  bool zero_padding;  // whether an output's rows outside every sequence get zeros, and are not left as they are
  std::array<std::uint8_t, 5> reserved;
  std::array<std::int64_t, kMaxRank> sizes;
  std::array<std::int64_t, kMaxRank> strides;  // in elements

  // The bytes that it spans, as offsets from its first element.
  struct ByteSpan {
    std::int64_t first;
    std::int64_t end;
  };

  bool given() const { return rank != 0; }
  bool empty() const;
  std::int64_t byte_stride(int dimension) const { return strides[dimension] * bytes_of(dtype); }
  ByteSpan byte_span() const;
  std::string sizes_text() const;
};

// All that a launch block depends on in a call. Tensors stand in the order of the operator's signature.
struct CallShape {
  // The caller's hints, rounded up to a power of two; 0 if not given.
  std::uint32_t max_q_len;
  std::uint32_t max_kv_len;
  std::array<TensorLayout, kMaxTensors> tensors;

  // The part in use, which is the key of the launch block.
  std::string_view bytes(std::size_t tensor_count) const {
    return {reinterpret_cast<const char*>(this), offsetof(CallShape, tensors) + tensor_count * sizeof(TensorLayout)};
  }
};
static_assert(std::has_unique_object_representations_v<CallShape>);

// The most that a caller will ever pass, for sizing one workspace.
struct CallLimits {
  std::int64_t tokens = 0;
  std::int64_t sequences = 0;
  std::int64_t kv_len = 0;
};

}  // namespace kernelgen
