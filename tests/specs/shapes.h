#pragma once

#include <cstdint>
#include <map>
#include <string_view>

#include "specs/spec.h"

namespace kernelgen {

// By letter, such as {{"T", 5}, {"B", 2}}.
using FreeSizes = std::map<std::string_view, std::int64_t>;

// The shape of a call in which every tensor of the spec is given, dense and row-major.
inline CallShape dense_shape(const Spec& spec, const FreeSizes& free_sizes) {
  CallShape shape{};
  for (std::size_t position = 0; position < spec.signature.size(); ++position) {
    const TensorSignature& tensor = spec.signature[position];
    TensorLayout& layout = shape.tensors[position];
    layout.dtype = tensor.dtype;
    layout.rank = static_cast<std::uint8_t>(tensor.extents.size());
    std::int64_t stride = 1;
    for (int dimension = layout.rank - 1; dimension >= 0; --dimension) {
      const Extent& extent = tensor.extents[dimension];
      const std::int64_t size = extent.fixed_size ? *extent.fixed_size : free_sizes.at(extent.label) + extent.surplus;
      layout.sizes[dimension] = size;
      layout.strides[dimension] = size == 1 ? 0 : stride;
      stride *= size;
    }
  }
  return shape;
}

inline TensorLayout& layout_in(CallShape& shape, const Spec& spec, std::string_view name) {
  return shape.tensors.at(find_tensor(spec.signature, name));
}

}  // namespace kernelgen
