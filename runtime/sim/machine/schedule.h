#pragma once

#include <optional>
#include <random>
#include <span>
#include <unordered_map>

#include "runtime/sim/lanes.h"

namespace kernelgen::sim {

// The order in which a launch runs its blocks, and a block its warps: by index, or shuffled by KERNELGEN_SIM_SEED.
// A seed gives the same order on every host.
class Schedule {
 public:
  explicit Schedule(U64 blocks);

  std::optional<U64> next_block();
  void shuffle_warps(std::span<int> warps);

 private:
  std::optional<std::mt19937_64> random_;
  U64 blocks_;
  U64 started_ = 0;
  std::unordered_map<U64, U64> displaced_;  // a shuffle's places that do not hold their own index
};

}  // namespace kernelgen::sim
