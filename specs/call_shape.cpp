#include "specs/call_shape.h"

#include <span>

#include "support/format.h"

namespace kernelgen {

bool TensorLayout::empty() const {
  for (int dimension = 0; dimension < rank; ++dimension) {
    if (sizes[dimension] == 0) return true;
  }
  return !given();
}

TensorLayout::ByteSpan TensorLayout::byte_span() const {
  if (empty()) return {0, 0};
  ByteSpan span{0, bytes_of(dtype)};
  for (int dimension = 0; dimension < rank; ++dimension) {
    const std::int64_t reach = (sizes[dimension] - 1) * byte_stride(dimension);
    (reach < 0 ? span.first : span.end) += reach;
  }
  return span;
}

std::string TensorLayout::sizes_text() const { return formatted("[{}]", joined(std::span(sizes.data(), rank))); }

}  // namespace kernelgen
