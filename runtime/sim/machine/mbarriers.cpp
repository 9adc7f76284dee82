#include "runtime/sim/machine/mbarriers.h"

#include <algorithm>

#include "runtime/sim/fault.h"
#include "runtime/sim/machine/block.h"

namespace kernelgen::sim {
namespace {

constexpr int kMaxFruitlessTimeouts = 1000;

}  // namespace

Mbarrier& Mbarriers::at(Warp& warp, int lane, Space space, U64 address) {
  const U32 offset = shared_offset(warp, lane, {space, address, Mbarrier::kBytes, Mbarrier::kBytes, "mbarrier"});
  if (const auto found = barriers_.find(offset); found != barriers_.end()) return found->second;
  const int agent = warp.block().warp_count() + static_cast<int>(barriers_.size());
  if (agent == SharedRaces::kMaxAgents) {
    lane_fault(lane, CUDA_ERROR_NOT_SUPPORTED, "at most {} warps and mbarriers a block are simulated", agent);
  }
  return barriers_.try_emplace(offset, agent, offset).first->second;
}

Mbarrier& Mbarriers::initialised_at(Warp& warp, Mask lanes, Space space, U64 address) {
  Mbarrier& barrier = at(warp, first_of(lanes), space, address);
  barrier.check_initialised(warp, lanes);
  return barrier;
}

void Mbarriers::finish_block(Block& block) {
  note_progress();
  for (auto& [offset, barrier] : barriers_) {
    if (!barrier.is_valid()) continue;
    if (barrier.has_unawaited_bulk_copy()) {
      fault(CUDA_ERROR_LAUNCH_FAILED,
            "{}: missing wait: the block ends while a bulk copy may still write its shared memory and signal the "
            "mbarrier at offset {}",
            block.describe(), offset);
    }
    block.shared().free_mbarrier(offset);
    barrier.discard();
  }
}

bool Mbarriers::time_out_waits() {
  if (std::ranges::none_of(barriers_, [](const auto& entry) { return entry.second.has_sleepers(); })) return false;
  if (++fruitless_timeouts_ > kMaxFruitlessTimeouts) return false;
  for (auto& [offset, barrier] : barriers_) barrier.time_out_waits();
  return true;
}

std::string Mbarriers::describe_waits() const {
  std::string text;
  for (const auto& [offset, barrier] : barriers_) text += barrier.describe_waits();
  return text;
}

}  // namespace kernelgen::sim
