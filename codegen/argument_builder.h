#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/launch_block.h"
#include "templates/primitives/head_tensor.cuh"

namespace kernelgen {

// Fills in a kernel's argument, and remembers which of its members are addresses.
template <class Params>
class ArgumentBuilder {
  static_assert(sizeof(Params) <= kMaxArgumentBytes && PlainBytes<Params>);

 public:
  explicit ArgumentBuilder(const CallView& call) : call_(call) {}

  Params& params() { return params_; }

  // `member` is in params(). It stays 0 for a tensor that the call left out.
  const TensorLayout& bind(unsigned long long& member, std::string_view tensor) {
    const int index = call_.index_of(tensor);
    const TensorLayout& layout = call_.shape().tensors[index];
    if (layout.given()) add_slot(member, index);
    return layout;
  }

  const TensorLayout& bind_heads(kg::HeadTensor& member, std::string_view tensor, int token_dimension = 0) {
    const TensorLayout& layout = bind(member.address, tensor);
    member.token_stride = layout.byte_stride(token_dimension);
    member.head_stride = layout.byte_stride(token_dimension + 1);
    return layout;
  }

  const TensorLayout& bind_pages(kg::PagedTensor& member, std::string_view tensor) {
    const TensorLayout& layout = bind_heads(member.first_page, tensor, 1);
    member.page_stride = layout.byte_stride(0);
    return layout;
  }

  const TensorLayout& bind_matrix(kg::Matrix& member, std::string_view tensor, int row_dimension) {
    const TensorLayout& layout = bind(member.address, tensor);
    member.row_stride = layout.byte_stride(row_dimension);
    return layout;
  }

  void bind_scales(kg::HeadScales& member, std::string_view tensor) {
    member.stride = bind(member.address, tensor).byte_stride(0);
  }

  void bind_workspace(unsigned long long& member, std::uint64_t offset) {
    member = offset;
    add_slot(member, AddressSlot::kWorkspace);
  }

  // A kernel may take only the first `bytes`.
  PackedArgument packed(std::size_t bytes = sizeof(Params)) const { return {std::string(start(), bytes), slots_}; }

 private:
  const char* start() const { return reinterpret_cast<const char*>(&params_); }

  void add_slot(const unsigned long long& member, int source) {
    const auto offset = reinterpret_cast<const char*>(&member) - start();
    slots_.push_back({static_cast<std::uint16_t>(offset), static_cast<std::uint16_t>(source)});
  }

  CallView call_;
  Params params_{};
  std::vector<AddressSlot> slots_;
};

}  // namespace kernelgen
