#include "runtime/sim/machine/warpgroups.h"

#include "runtime/sim/fault.h"
#include "runtime/sim/machine/block.h"

namespace kernelgen::sim {
namespace {

int first_of_group(const Warp& warp) { return warp.index() / kWarpsPerGroup * kWarpsPerGroup; }

}  // namespace

void Warpgroups::start_block() {
  for (std::vector<Step>& steps : steps_) steps.clear();
  members_.assign(block_.warp_count(), {.registers = block_.program().starting_registers.value_or(0)});
  free_registers_ = 0;
}

void Warpgroups::take_step(Warp& warp, const Agreed& agreed) {
  const Step step{warp.instruction(), warp.index(), agreed};
  const int first = first_of_group(warp);
  if (warp.live_lanes() != kAllLanes || first + kWarpsPerGroup > block_.warp_count()) {
    fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, "divergent warpgroup: it does not have all of its 128 threads");
  }
  std::vector<Step>& steps = steps_[first / kWarpsPerGroup];
  const std::size_t position = members_[warp.index()].steps++;
  if (position < steps.size()) {
    if (steps[position].instruction != step.instruction)
      report_parting("this warp runs another instruction", steps[position]);
    if (steps[position].agreed != agreed)
      report_parting("this warp has another descriptor or scale-d", steps[position]);
    return;
  }
  for (int other = first; other < first + kWarpsPerGroup; ++other) {
    if (members_[other].exited) report_parting(formatted("warp {} has exited", other), step);
  }
  steps.push_back(step);
}

void Warpgroups::warp_exited(const Warp& warp) {
  Member& member = members_[warp.index()];
  member.exited = true;
  const std::vector<Step>& steps = steps_[warp.index() / kWarpsPerGroup];
  if (member.steps < steps.size()) report_parting("this warp exits", steps[member.steps]);
}

void Warpgroups::report_parting(const std::string& problem, const Step& step) const {
  fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, "divergent warpgroup: {}, where warp {} runs {}", problem, step.warp,
        block_.program().describe(step.instruction));
}

void Warpgroups::check_last_change_is_over(const Warp& warp) const {
  const U32 changes = members_[warp.index()].register_changes;
  for (int other = first_of_group(warp); other < first_of_group(warp) + kWarpsPerGroup; ++other) {
    const Member& member = members_[other];
    if (changes == 0 || member.register_changes > changes) continue;
    if (member.register_changes < changes ||
        !block_.ordering().all_know(&Knowledge::past, {other, 0, member.last_change_time}, warp.index(), kAllLanes)) {
      fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, "setmaxnreg: the warpgroup has not synchronised since its last one");
    }
  }
}

void Warpgroups::set_registers(Warp& warp, U32 count, bool increases) {
  if (!block_.program().starting_registers) {
    fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, "setmaxnreg: the kernel needs .maxnreg, .maxntid or .reqntid");
  }
  take_step(warp);
  check_last_change_is_over(warp);
  Member& member = members_[warp.index()];
  if (increases ? count < member.registers : count > member.registers) {
    fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, "setmaxnreg: it cannot {} the warp's {} registers to {}",
          increases ? "raise" : "lower", member.registers, count);
  }
  ++member.register_changes;
  member.last_change_time = block_.ordering().now(warp.index());
  warp.set_at_barrier(true);
  requests_.insert(increases ? requests_.end() : requests_.begin(), {&warp, count});
  grant_requests();
}

void Warpgroups::grant_requests() {
  for (auto request = requests_.begin(); request != requests_.end();) {
    U32& owned = members_[request->warp->index()].registers;
    if (request->count > owned + free_registers_) {
      ++request;
      continue;
    }
    free_registers_ += owned - request->count;
    owned = request->count;
    request->warp->set_at_barrier(false);
    request = requests_.erase(request);
  }
}

std::string Warpgroups::describe_waits() const {
  std::string text;
  for (const auto& [warp, count] : requests_) {
    text += formatted("\n  warp {} waits to go from {} to {} registers, but the block's pool has {}, in {}",
                      warp->index(), members_[warp->index()].registers, count, free_registers_,
                      block_.program().describe(warp->instruction()));
  }
  return text;
}

}  // namespace kernelgen::sim
