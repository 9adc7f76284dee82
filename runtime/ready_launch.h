#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "codegen/launch_block.h"
#include "runtime/bound_call.h"
#include "runtime/driver/driver.h"

namespace kernelgen {

struct LoadedKernel {
  CUfunction function;
  const char* name;  // lasts as long as the operator
  int threads;
  int shared_bytes;
  bool awaits_previous;  // so it may start before the kernel ahead of it has ended
};

// A launch block with its kernels loaded: all that is left to do is to check the addresses and write them in.
// It belongs to one thread.
class ReadyLaunch {
 public:
  // `kernels` has an entry for each launch of the block.
  ReadyLaunch(const CallView& call, LaunchBlock block, std::vector<LoadedKernel> kernels);

  void check_addresses(const Signature& signature, const CallAddresses& addresses, std::size_t workspace_bytes) const;
  void launch(const Driver& driver, const CallAddresses& addresses, CUstream stream);

  std::uint64_t workspace_bytes() const { return block_.workspace_bytes; }

 private:
  // For each tensor that has elements.
  struct AddressRule {
    std::uint32_t position;
    std::uint32_t alignment_mask;
  };

  void check_workspace(std::uint64_t address, std::size_t workspace_bytes) const;
  void encode_maps(const Driver& driver, const CallAddresses& addresses);

  LaunchBlock block_;
  bool maps_encoded_ = false;  // into the block's arguments, at the first launch, whose addresses have been checked
  std::vector<LoadedKernel> kernels_;
  std::vector<AddressRule> rules_;  // the written tensors come first
  std::size_t written_count_ = 0;
  std::optional<std::pair<std::uint32_t, std::uint32_t>> may_coincide_;  // an output, and the input that it may replace
};

}  // namespace kernelgen
