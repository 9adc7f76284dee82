#include "specs/shape_check.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "support/error.h"

namespace kernelgen {
namespace {

// Far past any memory, yet small enough that sums of offsets cannot overflow.
constexpr std::int64_t kMaxReach = std::int64_t{1} << 56;

// The value of each free extent, taken from the first tensor that has it.
class FreeExtents {
 public:
  FreeExtents() { bound_.reserve(8); }

  void match(const TensorSignature& tensor, int dimension, std::int64_t size) {
    const Extent& extent = tensor.extents[dimension];
    const auto known = std::ranges::find(bound_, extent.label, &Bound::label);
    if (known == bound_.end()) {
      if (size < extent.surplus) {
        refuse("{}: dimension {} is {}, but {} is at least {}", tensor.name, dimension, size, extent.text(),
               extent.surplus);
      }
      bound_.push_back({extent.label, size - extent.surplus, tensor.name});
    } else if (size != known->value + extent.surplus) {
      refuse("{}: dimension {} is {}, but {} is {} going by {}", tensor.name, dimension, size, extent.text(),
             known->value + extent.surplus, known->source);
    }
  }

 private:
  struct Bound {
    std::string_view label;
    std::int64_t value;
    std::string_view source;
  };
  std::vector<Bound> bound_;
};

void check_sizes(const TensorSignature& tensor, const TensorLayout& layout, FreeExtents& free_extents) {
  if (layout.rank != tensor.extents.size()) {
    refuse("{}: the shape is {}, but must have {} dimension{}: {}", tensor.name, layout.sizes_text(),
           tensor.extents.size(), tensor.extents.size() == 1 ? "" : "s", tensor.extents_text());
  }
  for (int dimension = 0; dimension < layout.rank; ++dimension) {
    const Extent& extent = tensor.extents[dimension];
    const std::int64_t size = layout.sizes[dimension];
    if (size < 0 || size > kMaxCount) {
      refuse("{}: dimension {} is {}, but must be from 0 to {}", tensor.name, dimension, size, kMaxCount);
    }
    if (!extent.fixed_size) {
      free_extents.match(tensor, dimension, size);
    } else if (size != *extent.fixed_size && (size != 1 || !extent.may_be_one)) {
      refuse("{}: dimension {} is {}, but the spec's {} is {}{}", tensor.name, dimension, size, extent.label,
             *extent.fixed_size, extent.may_be_one ? " (or give 1 for all)" : "");
    }
  }
}

void check_strides(const TensorSignature& tensor, const TensorLayout& layout) {
  const int last = layout.rank - 1;
  if (layout.sizes[last] > 1 && layout.strides[last] != 1) {
    refuse("{}: the last dimension has stride {}, but must be contiguous (stride 1)", tensor.name,
           layout.strides[last]);
  }
  for (int dimension = 0; dimension < last; ++dimension) {
    const std::int64_t stride = layout.strides[dimension];
    const std::int64_t longest = kMaxReach / layout.sizes[dimension];
    if (stride > longest || stride < -longest) {
      refuse("{}: dimension {} has stride {}, which reaches past any memory", tensor.name, dimension, stride);
    }
    if (layout.byte_stride(dimension) % tensor.alignment() != 0) {
      refuse("{}: dimension {} has a stride of {} bytes, but head vectors must be aligned to {} bytes", tensor.name,
             dimension, layout.byte_stride(dimension), tensor.alignment());
    }
  }
}

// Each dimension must step over all the finer ones, as in any slice or permutation of a dense tensor.
void check_no_self_overlap(const TensorSignature& tensor, const TensorLayout& layout) {
  std::array<std::pair<std::int64_t, int>, kMaxRank> by_stride{};
  for (int dimension = 0; dimension < kMaxRank; ++dimension) {
    by_stride[dimension] = {std::abs(layout.strides[dimension]), dimension};
  }
  std::ranges::sort(by_stride);
  std::int64_t covered = 1;
  for (const auto& [stride, dimension] : by_stride) {
    if (layout.sizes[dimension] <= 1) continue;
    if (stride < covered) {
      refuse("{}: is written, but its elements overlap: dimension {} has stride {} and needs at least {}", tensor.name,
             dimension, layout.strides[dimension], covered);
    }
    covered += stride * (layout.sizes[dimension] - 1);
  }
}

}  // namespace

void check_shape(const CallView& call) {
  FreeExtents free_extents;
  for (std::size_t index = 0; index < call.signature().size(); ++index) {
    const TensorSignature& tensor = call.signature()[index];
    const TensorLayout& layout = call.shape().tensors[index];
    if (!layout.given()) {
      if (tensor.optional) continue;
      refuse("{}: is missing; the spec needs it as {} {}", tensor.name, name_of(tensor.dtype), tensor.extents_text());
    }
    if (layout.dtype != tensor.dtype && (layout.dtype != tensor.wide_dtype() || !tensor.may_be_wide)) {
      refuse("{}: the dtype is {}, but must be {}{}", tensor.name, name_of(layout.dtype), name_of(tensor.dtype),
             tensor.may_be_wide ? formatted(" or {}", name_of(tensor.wide_dtype())) : "");
    }
    check_sizes(tensor, layout, free_extents);
    if (layout.empty()) continue;
    check_strides(tensor, layout);
    if (tensor.written()) check_no_self_overlap(tensor, layout);
  }
}

}  // namespace kernelgen
