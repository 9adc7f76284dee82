#include "runtime/ready_launch.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <utility>

#include "support/error.h"

namespace kernelgen {
namespace {

[[noreturn]] void refuse_address(const TensorSignature& tensor, std::uint64_t address, std::uint32_t alignment) {
  if (address == 0) refuse("{}: its data pointer is null", tensor.name);
  refuse("{}: its address {:#x} is aligned to {} bytes, but must be aligned to {}", tensor.name, address,
         address & -address, alignment);
}

}  // namespace

ReadyLaunch::ReadyLaunch(const CallView& call, LaunchBlock block, std::vector<LoadedKernel> kernels)
    : block_(std::move(block)), kernels_(std::move(kernels)) {
  rules_.reserve(call.signature().size());
  for (std::uint32_t position = 0; position < call.signature().size(); ++position) {
    const TensorSignature& tensor = call.signature()[position];
    const TensorLayout& layout = call.shape().tensors[position];
    if (layout.empty()) continue;
    rules_.push_back({position, static_cast<std::uint32_t>(std::max(tensor.alignment(), bytes_of(layout.dtype)) - 1)});
    if (!tensor.may_replace.empty() && call[tensor.may_replace].strides == layout.strides) {
      may_coincide_ = {position, static_cast<std::uint32_t>(call.index_of(tensor.may_replace))};
    }
    if (tensor.written()) std::swap(rules_[written_count_++], rules_.back());
  }
}

void ReadyLaunch::check_addresses(const Signature& signature, const CallAddresses& addresses,
                                  std::size_t workspace_bytes) const {
  if (block_.workspace_bytes != 0) check_workspace(addresses[AddressSlot::kWorkspace], workspace_bytes);
  for (const auto& [position, alignment_mask] : rules_) {
    const std::uint64_t address = addresses[position];
    if (address == 0 || (address & alignment_mask) != 0)
      refuse_address(signature[position], address, alignment_mask + 1);
    if (address - addresses[AddressSlot::kWorkspace] < block_.workspace_bytes) {
      refuse("workspace: is written, but shares its memory with {}", signature[position].name);
    }
  }
  // Views may interleave, so a full test for overlap is dear. Passing one tensor twice is the usual slip.
  const auto* const end = rules_.data() + rules_.size();
  for (const AddressRule& written : std::span(rules_).first(written_count_)) {
    const std::uint64_t address = addresses[written.position];
    for (const AddressRule& other : std::span(&written + 1, end)) {
      if (addresses[other.position] != address) continue;
      if (may_coincide_ == std::pair(written.position, other.position)) continue;
      refuse("{}: is written, but shares its memory with {}", signature[written.position].name,
             signature[other.position].name);
    }
  }
}

void ReadyLaunch::check_workspace(std::uint64_t address, std::size_t workspace_bytes) const {
  if (address == 0 || workspace_bytes < block_.workspace_bytes) {
    refuse("workspace: has {} bytes, but this call needs {}", address == 0 ? 0 : workspace_bytes,
           block_.workspace_bytes);
  }
  if (address % kWorkspaceAlignment != 0) {
    refuse("workspace: its address {:#x} is aligned to {} bytes, but must be aligned to {}", address,
           address & -address, kWorkspaceAlignment);
  }
}

void ReadyLaunch::launch(const Driver& driver, const CallAddresses& addresses, CUstream stream) const {
  alignas(16) std::array<char, kMaxArgumentBytes> argument;  // NOLINT(*-member-init): filled before each use
  void* argument_pointer = argument.data();
  const LoadedKernel* kernel = kernels_.data();
  for (const KernelLaunch& launch : block_.launches) {
    std::memcpy(argument.data(), launch.argument.bytes.data(), launch.argument.bytes.size());
    for (const AddressSlot& slot : launch.argument.slots) {
      std::uint64_t address = 0;
      std::memcpy(&address, &argument[slot.offset], sizeof address);
      address += addresses[slot.source];
      std::memcpy(&argument[slot.offset], &address, sizeof address);
    }
    const CUresult result = driver.launch_kernel(kernel->function, launch.blocks, 1, 1, kernel->threads, 1, 1,
                                                 kernel->shared_bytes, stream, &argument_pointer, nullptr);
    if (result != CUDA_SUCCESS) driver.check(result, formatted("launching {}", kernel->name));
    ++kernel;
  }
}

}  // namespace kernelgen
