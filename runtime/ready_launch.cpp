#include "runtime/ready_launch.h"

#include <algorithm>
#include <bitset>
#include <span>
#include <utility>

#include "support/error.h"

namespace kernelgen {
namespace {

// The refusals are kept out of line, so that the checks need no stack frame.
[[noreturn, gnu::noinline]] void refuse_address(const TensorSignature& tensor, std::uint64_t address,
                                                std::uint64_t alignment) {
  if (address == 0) refuse("{}: its data pointer is null", tensor.name);
  if (address % alignment == 0) refuse("workspace: is written, but shares its memory with {}", tensor.name);
  refuse("{}: its address {:#x} is aligned to {} bytes, but must be aligned to {}", tensor.name, address,
         address & -address, alignment);
}

[[noreturn, gnu::noinline]] void refuse_sharing(const TensorSignature& written, const TensorSignature& other) {
  refuse("{}: is written, but shares its memory with {}", written.name, other.name);
}

std::bitset<kMaxTensors> mapped_tensors(const LaunchBlock& block) {
  std::bitset<kMaxTensors> mapped;
  for (const KernelLaunch& launch : block.launches) {
    for (const TensorMapSlot& slot : launch.argument.maps) mapped[slot.source] = true;
  }
  return mapped;
}

CUresult launch_in_turn(const Driver& driver, const LoadedKernel& kernel, std::uint32_t blocks, CUstream stream,
                        void* argument) {
  return driver.launch_kernel(kernel.function, blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes, stream,
                              &argument, nullptr);
}

CUresult launch_as_dependent(const Driver& driver, const LoadedKernel& kernel, std::uint32_t blocks, CUstream stream,
                             void* argument) {
  CUlaunchAttribute overlap{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  overlap.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{.gridDimX = blocks,
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = static_cast<unsigned>(kernel.threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = static_cast<unsigned>(kernel.shared_bytes),
                              .hStream = stream,
                              .attrs = &overlap,
                              .numAttrs = 1};
  return driver.launch_kernel_ex(&config, kernel.function, &argument, nullptr);
}

}  // namespace

ReadyLaunch::ReadyLaunch(const CallView& call, LaunchBlock block, const std::vector<LoadedKernel>& kernels)
    : workspace_bytes_(block.workspace_bytes) {
  add_rules(call, block);
  steps_.reserve(kernels.size());
  for (KernelLaunch& launch : block.launches) {
    const LoadedKernel& kernel = kernels[steps_.size()];
    // The first waits its turn: kernels read the caller's inputs as constants, and whatever ran before may write them.
    const bool dependent = kernel.awaits_previous && !steps_.empty();
    steps_.push_back({kernel, launch.blocks, dependent, KernelArgument(std::move(launch.argument))});
  }
}

void ReadyLaunch::add_rules(const CallView& call, const LaunchBlock& block) {
  const std::bitset<kMaxTensors> mapped = mapped_tensors(block);
  rules_.reserve(call.signature().size());
  for (std::size_t position = 0; position < call.signature().size(); ++position) {
    const TensorSignature& tensor = call.signature()[position];
    const TensorLayout& layout = call.shape().tensors[position];
    if (layout.empty()) continue;
    const int least = mapped[position] ? kMappedAlignment : bytes_of(layout.dtype);
    rules_.push_back({position, static_cast<std::uint64_t>(std::max(tensor.alignment(), least) - 1)});
    if (!tensor.may_replace.empty() && call[tensor.may_replace].strides == layout.strides) {
      may_coincide_ = {position, call.index_of(tensor.may_replace)};
    }
    if (tensor.written()) std::swap(rules_[written_count_++], rules_.back());
  }
}

void ReadyLaunch::check_addresses(const Signature& signature, const CallAddresses& addresses,
                                  std::size_t workspace_bytes) const {
  const std::uint64_t workspace = addresses[AddressSlot::kWorkspace];
  if (workspace_bytes_ != 0 &&
      (workspace == 0 || workspace_bytes < workspace_bytes_ || workspace % kWorkspaceAlignment != 0)) {
    refuse_workspace(workspace, workspace_bytes);
  }
  for (const AddressRule& rule : rules_) {
    const std::uint64_t address = addresses[rule.position];
    if (address == 0 || (address & rule.alignment_mask) != 0 || address - workspace < workspace_bytes_) {
      refuse_address(signature[rule.position], address, rule.alignment_mask + 1);
    }
  }
  // Views may interleave, so a full test for overlap is dear. Passing one tensor twice is the usual slip.
  const auto* const end = rules_.data() + rules_.size();
  for (const AddressRule& written : std::span(rules_).first(written_count_)) {
    const std::uint64_t address = addresses[written.position];
    for (const AddressRule& other : std::span(&written + 1, end)) {
      if (addresses[other.position] != address) continue;
      if (may_coincide_ == std::pair(written.position, other.position)) continue;
      refuse_sharing(signature[written.position], signature[other.position]);
    }
  }
}

void ReadyLaunch::refuse_workspace(std::uint64_t address, std::size_t workspace_bytes) const {
  if (address == 0 || workspace_bytes < workspace_bytes_) {
    refuse("workspace: has {} bytes, but this call needs {}", address == 0 ? 0 : workspace_bytes, workspace_bytes_);
  }
  refuse("workspace: its address {:#x} is aligned to {} bytes, but must be aligned to {}", address, address & -address,
         kWorkspaceAlignment);
}

void ReadyLaunch::launch(const Driver& driver, const CallAddresses& addresses, CUstream stream) {
  for (auto& [kernel, blocks, dependent, argument] : steps_) {
    void* const bytes = argument.with(addresses, driver);
    const CUresult result = dependent ? launch_as_dependent(driver, kernel, blocks, stream, bytes)
                                      : launch_in_turn(driver, kernel, blocks, stream, bytes);
    if (result != CUDA_SUCCESS) driver.check(result, formatted("launching {}", kernel.name));
  }
}

}  // namespace kernelgen
