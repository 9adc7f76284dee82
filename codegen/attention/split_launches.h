#pragma once

#include <algorithm>
#include <cstdint>

#include "codegen/attention/argument.h"
#include "codegen/attention/tiling.h"

namespace kernelgen {

// The grid and workspace of a split kernel and of the combine kernel after it.
class SplitLaunches {
 public:
  // A whole wave of blocks unless tuning says otherwise, which is the most that any shape gets.
  SplitLaunches(const AttentionSpec& spec, const Machine& machine, const AttentionTiling& chosen)
      : spec_(spec),
        machine_(machine),
        tiling_(chosen.tiling),
        blocks_(std::int64_t{machine.sm_count} * chosen.blocks_per_sm) {
    blocks_ = machine.choices.blocks_or(blocks_, blocks_);
  }

  // Fewer blocks, if this many query tiles of each KV head have not the work for them.
  void fit(std::int64_t tiles, std::int64_t keys) {
    const std::int64_t tile_steps = 1 + kg::ceil_div<std::int64_t>(keys, tiling_.keys());
    const std::int64_t steps = std::min(tiles, blocks_) * spec_.num_kv_heads * tile_steps;
    blocks_ = std::min(blocks_, kg::ceil_div<std::int64_t>(steps, kg::attention::kMinBlockSteps));
  }

  PartsLayout parts() const { return {spec_, slots(), slots() * tiling_.rows()}; }

  template <class Argument, class Kernel>
  void add_to(LaunchBlock& block, Argument& argument, Kernel split, Kernel combine) const {
    const PartsLayout layout = parts();
    argument.bind_parts(layout);
    argument.params().parts.rows_per_slot = tiling_.rows();
    block.launches.push_back(argument.launch_of(split, blocks_));
    const int audit_blocks = argument.add_audit(kg::attention::kCombineThreads, machine_);
    block.launches.push_back(argument.launch_of(combine, slots() + audit_blocks));
    // Earlier launches are done with the workspace by now.
    block.workspace_bytes = std::max(block.workspace_bytes, layout.bytes);
  }

 private:
  std::uint64_t slots() const { return blocks_ * kg::attention::kPartSlotsPerBlock; }

  const AttentionSpec& spec_;
  const Machine& machine_;
  kg::attention::Tiling tiling_;
  std::int64_t blocks_;
};

}  // namespace kernelgen
