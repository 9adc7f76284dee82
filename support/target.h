#pragma once

#include <span>
#include <string_view>

namespace kernelgen {

// A GPU architecture that kernels are compiled for, with its launch limits.
struct Target {
  std::string_view name;  // as NVRTC spells it
  int capability;         // 86 for compute capability 8.6
  bool specific;          // an `a` target: it runs on this one capability only
  int max_shared_bytes;   // of one block, after opting in
  int shared_bytes_per_sm;
  int usual_sm_count;  // of the target's usual card, for when no GPU tells it

  bool has_wgmma() const { return specific && capability == 90; }
  bool runs_on(int device_capability) const;
  bool operator==(const Target& other) const { return name == other.name; }
};

// The driver keeps this much of an SM's shared memory for each resident block.
inline constexpr int kReservedSharedBytes = 1024;

std::span<const Target> all_targets();

// Takes "sm_90a", "sm90a", "90a" or "9.0a"; refuses anything else with the list of targets.
const Target& parse_target(std::string_view text);

// The best target that a GPU can run; fails as unavailable if there is none.
const Target& target_for_device(int capability);

// Used when there is no GPU to ask.
const Target& default_target();

}  // namespace kernelgen
