#pragma once

#include <cstdint>
#include <string_view>

#include "codegen/argument_builder.h"
#include "specs/shape_check.h"
#include "support/error.h"
#include "templates/kv/params.cuh"

namespace kernelgen {

// So many blocks take so many entries of a tensor.
struct BlockShare {
  int blocks = 1;
  int entries = 1;
};

// The argument of an operator that is one launch, over the entries of one tensor.
template <class Params>
class TokenArgument : public ArgumentBuilder<Params> {
 public:
  using ArgumentBuilder<Params>::ArgumentBuilder;

  const TensorLayout& bind_indices(kg::kv::Indices& indices, std::string_view name) {
    const TensorLayout& layout = this->bind(indices.address, name);
    indices.element_bytes = bytes_of(layout.dtype);
    return layout;
  }

  LaunchBlock launch(const CallView& call, std::string_view entries, BlockShare share) const {
    const std::int64_t count = call[entries].sizes[0];
    const std::int64_t blocks = kg::ceil_div<std::int64_t>(count, share.entries) * share.blocks;
    if (blocks > kMaxCount) {
      refuse("{}: has {} entries, but one call of this spec takes {} at most", entries, count,
             kMaxCount / share.blocks * share.entries);
    }
    if (blocks == 0) return {};
    return {{{0, static_cast<std::uint32_t>(blocks), this->packed()}}};
  }
};

}  // namespace kernelgen
