#include "runtime/ready_launch.h"

#include <algorithm>
#include <array>
#include <bit>
#include <bitset>
#include <cstring>
#include <span>
#include <utility>

#include "runtime/tensor_map_encoding.h"
#include "support/error.h"

namespace kernelgen {
namespace {

[[noreturn]] void refuse_address(const TensorSignature& tensor, std::uint64_t address, std::uint32_t alignment) {
  if (address == 0) refuse("{}: its data pointer is null", tensor.name);
  refuse("{}: its address {:#x} is aligned to {} bytes, but must be aligned to {}", tensor.name, address,
         address & -address, alignment);
}

std::bitset<kMaxTensors> mapped_tensors(const LaunchBlock& block) {
  std::bitset<kMaxTensors> mapped;
  for (const KernelLaunch& launch : block.launches) {
    for (const TensorMapSlot& slot : launch.argument.maps) mapped[slot.source] = true;
  }
  return mapped;
}

// `bytes` is aligned as a tensor map must be.
void write_argument(char* bytes, const PackedArgument& argument, const CallAddresses& addresses, const Driver& driver) {
  std::memcpy(bytes, argument.bytes.data(), argument.bytes.size());
  for (const AddressSlot& slot : argument.slots) {
    std::uint64_t address = 0;
    std::memcpy(&address, bytes + slot.offset, sizeof address);
    address += addresses[slot.source];
    std::memcpy(bytes + slot.offset, &address, sizeof address);
  }
  for (const TensorMapSlot& slot : argument.maps) {
    driver.check(driver.tensor_map_replace_address(reinterpret_cast<CUtensorMap*>(bytes + slot.offset),
                                                   std::bit_cast<void*>(addresses[slot.source])),
                 "changing a tensor map's address");
  }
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

ReadyLaunch::ReadyLaunch(const CallView& call, LaunchBlock block, std::vector<LoadedKernel> kernels)
    : block_(std::move(block)), kernels_(std::move(kernels)) {
  const std::bitset<kMaxTensors> mapped = mapped_tensors(block_);
  rules_.reserve(call.signature().size());
  for (std::uint32_t position = 0; position < call.signature().size(); ++position) {
    const TensorSignature& tensor = call.signature()[position];
    const TensorLayout& layout = call.shape().tensors[position];
    if (layout.empty()) continue;
    const int least = mapped[position] ? kMappedAlignment : bytes_of(layout.dtype);
    rules_.push_back({position, static_cast<std::uint32_t>(std::max(tensor.alignment(), least) - 1)});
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

void ReadyLaunch::encode_maps(const Driver& driver, const CallAddresses& addresses) {
  for (KernelLaunch& launch : block_.launches) {
    for (const auto& [offset, source, shape] : launch.argument.maps) {
      CUtensorMap map;
      driver.check(encode_tensor_map(driver, &map, std::bit_cast<void*>(addresses[source]), shape),
                   "encoding a tensor map");
      std::memcpy(&launch.argument.bytes[offset], &map, sizeof map);
    }
  }
  maps_encoded_ = true;
}

void ReadyLaunch::launch(const Driver& driver, const CallAddresses& addresses, CUstream stream) {
  if (!maps_encoded_) encode_maps(driver, addresses);
  alignas(CUtensorMap) std::array<char, kMaxArgumentBytes> argument;  // NOLINT(*-member-init): filled before each use
  const LoadedKernel* kernel = kernels_.data();
  for (const KernelLaunch& launch : block_.launches) {
    write_argument(argument.data(), launch.argument, addresses, driver);
    // The first waits its turn: kernels read the caller's inputs as constants, and whatever ran before may write them.
    const CUresult result = kernel != kernels_.data() && kernel->awaits_previous
                                ? launch_as_dependent(driver, *kernel, launch.blocks, stream, argument.data())
                                : launch_in_turn(driver, *kernel, launch.blocks, stream, argument.data());
    if (result != CUDA_SUCCESS) driver.check(result, formatted("launching {}", kernel->name));
    ++kernel;
  }
}

}  // namespace kernelgen
