#include "codegen/tensor_map.h"

#include <algorithm>
#include <initializer_list>

namespace kernelgen {
namespace {

constexpr std::int64_t kMaxSize = std::int64_t{1} << 32;
constexpr int kMaxBoxSide = 256;
constexpr std::int64_t kMaxBoxBytes = 227 << 10;  // a box lands in one block's shared memory

bool is_one_of(int value, std::initializer_list<int> choices) { return std::ranges::count(choices, value) != 0; }

bool has_valid_sizes(const TensorMapShape& shape) {
  return std::all_of(shape.sizes.begin(), shape.sizes.begin() + shape.rank,
                     [](std::int64_t size) { return size >= 1 && size <= kMaxSize; });
}

// cuda.h pictures each stride as spanning the whole dimension inside it. The outer dimensions may come in any order,
// though: CUTLASS puts them in the order of the box. Rows that overlap or repeat have no such precedent.
bool has_valid_strides(const TensorMapShape& shape) {
  const std::int64_t row_bytes = shape.sizes[0] * shape.element_bytes;
  for (int dimension = 1; dimension < shape.rank; ++dimension) {
    if (shape.sizes[dimension] == 1) continue;
    const std::int64_t stride = shape.byte_strides[dimension];
    if (stride < row_bytes || stride > kMaxMappedStride || stride % kMappedAlignment != 0) return false;
  }
  return true;
}

bool has_valid_box(const TensorMapShape& shape) {
  std::int64_t bytes = shape.element_bytes;
  for (int dimension = 0; dimension < shape.rank; ++dimension) {
    if (shape.box[dimension] < 1 || shape.box[dimension] > kMaxBoxSide) return false;
    bytes *= shape.box[dimension];
  }
  const int row_bytes = shape.box[0] * shape.element_bytes;
  const bool within_swizzle = shape.swizzle_bytes == 0 || row_bytes <= shape.swizzle_bytes;
  return bytes <= kMaxBoxBytes && row_bytes % kMappedAlignment == 0 && within_swizzle;
}

}  // namespace

bool TensorMapShape::describable() const {
  return rank >= 1 && rank <= std::ssize(sizes) && is_one_of(element_bytes, {1, 2, 4, 8}) &&
         is_one_of(swizzle_bytes, {0, 32, 64, 128}) && has_valid_sizes(*this) && has_valid_strides(*this) &&
         has_valid_box(*this);
}

}  // namespace kernelgen
