#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "specs/signature.h"

namespace kernelgen {

// An int32 or int64 tensor of one or two dimensions, readable on the host.
class IndexTensor {
 public:
  IndexTensor(std::string_view name, const TensorLayout& layout, const std::byte* data)
      : name_(name), layout_(layout), data_(data) {}

  std::string_view name() const { return name_; }
  std::int64_t size(int dimension = 0) const { return layout_.sizes[dimension]; }
  std::int64_t at(std::int64_t row, std::int64_t column = 0) const;

 private:
  std::string_view name_;
  const TensorLayout& layout_;
  const std::byte* data_;
};

// A call of a valid shape, with host copies of its metadata tensors.
class HostMetadata {
 public:
  // `data` is in signature order; entries for other roles are not read.
  HostMetadata(const CallView& call, std::span<const std::byte* const> data) : call_(call), data_(data) {}

  const CallView& call() const { return call_; }
  IndexTensor operator[](std::string_view name) const { return {name, call_[name], data_[call_.index_of(name)]}; }

  // Offsets must not decrease, and must lie within the rows of the tensor that they cut up.
  void check_offsets(std::string_view offsets_name, std::string_view rows_name) const;
  // The same for the two offsets of one sequence.
  void check_offsets_of(std::int64_t sequence, std::string_view offsets_name, std::string_view rows_name) const;

  // What a sequence with no queries has in the other tensors is never used.
  bool has_queries(std::int64_t sequence) const;

 private:
  void check_offset_range(std::string_view offsets_name, std::string_view rows_name, std::int64_t first,
                          std::int64_t end) const;

  CallView call_;
  std::span<const std::byte* const> data_;
};

}  // namespace kernelgen
