#include "runtime/address_rules.h"

#include <algorithm>
#include <array>
#include <bitset>
#include <span>
#include <utility>

#include "runtime/overlap.h"
#include "support/error.h"

namespace kernelgen {
namespace {

std::string_view name_at(const Signature& signature, std::size_t position) {
  return position == AddressSlot::kWorkspace ? "workspace" : signature[position].name;
}

// The refusals are kept out of line, so that the checks stay short.
[[noreturn, gnu::noinline]] void refuse_address(const Signature& signature, std::size_t position, std::uint64_t address,
                                                std::uint64_t alignment) {
  const std::string_view name = name_at(signature, position);
  if (address == 0) refuse("{}: its data pointer is null", name);
  refuse("{}: its address {:#x} is aligned to {} bytes, but must be aligned to {}", name, address, address & -address,
         alignment);
}

[[noreturn, gnu::noinline]] void refuse_workspace_size(std::size_t given, std::size_t needed) {
  refuse("workspace: has {} bytes, but this call needs {}", given, needed);
}

std::bitset<kMaxTensors> mapped_tensors(const LaunchBlock& block) {
  std::bitset<kMaxTensors> mapped;
  for (const KernelLaunch& launch : block.launches) {
    for (const TensorMapSlot& slot : launch.argument.maps) mapped[slot.source] = true;
  }
  return mapped;
}

}  // namespace

AddressRules::AddressRules(const CallView& call, const LaunchBlock& block) : workspace_bytes_(block.workspace_bytes) {
  const Signature& signature = call.signature();
  const std::bitset<kMaxTensors> mapped = mapped_tensors(block);
  buffers_.reserve(signature.size() + 1);
  if (const auto bytes = static_cast<std::int64_t>(workspace_bytes_); bytes != 0) {
    const TensorLayout layout{.dtype = DType::kUint8, .rank = 1, .sizes = {bytes}, .strides = {1}};
    buffers_.push_back({AddressSlot::kWorkspace, kWorkspaceAlignment - 1, {0, bytes}, layout});
  }
  const auto add_tensors = [&](bool written) {
    for (std::size_t position = 0; position < signature.size(); ++position) {
      if (signature[position].written() != written) continue;
      const TensorLayout& layout = call.shape().tensors[position];
      const TensorLayout::ByteSpan span = layout.byte_span();
      if (span.first == span.end) continue;
      const int least = mapped[position] ? kMappedAlignment : bytes_of(layout.dtype);
      const auto alignment = static_cast<std::uint64_t>(std::max(signature[position].alignment(), least));
      buffers_.push_back({position, alignment - 1, span, layout});
    }
  };
  add_tensors(true);
  written_count_ = buffers_.size();
  add_tensors(false);
}

void AddressRules::check(const Signature& signature, const CallAddresses& addresses, std::size_t workspace_bytes) {
  const std::size_t given_bytes = addresses[AddressSlot::kWorkspace] != 0 ? workspace_bytes : 0;
  if (given_bytes < workspace_bytes_) refuse_workspace_size(given_bytes, workspace_bytes_);

  struct Range {
    std::uint64_t first;
    std::uint64_t end;
  };
  std::array<Range, kMaxTensors + 1> ranges;  // NOLINT(*-member-init): each is set before it is read
  Range* end = ranges.data();
  for (const Buffer& buffer : buffers_) {
    const std::uint64_t address = addresses[buffer.position];
    if (address == 0 || (address & buffer.alignment_mask) != 0) {
      refuse_address(signature, buffer.position, address, buffer.alignment_mask + 1);
    }
    *end++ = {address + buffer.span.first, address + buffer.span.end};
  }
  for (const Range* written = ranges.data(); written != ranges.data() + written_count_; ++written) {
    const Range own = *written;
    for (const Range* other = written + 1; other != end; ++other) {
      if (other->first >= own.end || own.first >= other->end) [[likely]] {
        continue;
      }
      check_interleaving(signature, addresses, buffers_[written - ranges.data()], buffers_[other - ranges.data()]);
    }
  }
}

// Keys and values in one pool are as far apart in every layer, so the search runs once.
void AddressRules::check_interleaving(const Signature& signature, const CallAddresses& addresses, const Buffer& written,
                                      const Buffer& other) {
  const auto distance = static_cast<std::int64_t>(addresses[other.position] - addresses[written.position]);
  const auto known = std::ranges::find_if(
      interleavings_, [&](const Interleaving& pair) { return pair.written == &written && pair.other == &other; });
  if (known != interleavings_.end() && known->distance == distance) return;

  const std::string_view other_name = name_at(signature, other.position);
  const bool replaces = distance == 0 && written.position != AddressSlot::kWorkspace &&
                        signature[written.position].may_replace == other_name &&
                        written.layout.strides == other.layout.strides;
  if (!replaces && share_a_byte(written.layout, other.layout, distance)) {
    refuse("{}: is written, but shares its memory with {}", name_at(signature, written.position), other_name);
  }
  (known != interleavings_.end() ? *known : interleavings_.emplace_back()) = {&written, &other, distance};
}

}  // namespace kernelgen
