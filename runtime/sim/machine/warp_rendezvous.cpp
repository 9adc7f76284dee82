// How a warp's lanes wait for each other at .sync and .aligned instructions.

#include <algorithm>

#include "runtime/sim/fault.h"
#include "runtime/sim/machine/block.h"
#include "runtime/sim/machine/warp.h"

namespace kernelgen::sim {

inline Mask Warp::awaited_lanes(const Instruction& instruction, int lane) {
  if (instruction.flow == Flow::kWholeWarp) return kAllLanes;
  if (instruction.flow != Flow::kMemberLanes) return live_lanes_;
  const Mask members = registers_.row(instruction.operands.back())[lane];
  if (!has(members, lane)) {
    lane_fault(lane, CUDA_ERROR_ILLEGAL_INSTRUCTION, "lane {} is not in its own member mask {:#010x}", lane, members);
  }
  return members & live_lanes_;
}

void Warp::run_collective(const Instruction& instruction, Mask lanes) {
  Mask ready = 0;
  for (const int lane : Members(lanes)) {
    if ((awaited_lanes(instruction, lane) & ~lanes) == 0) ready |= bit(lane);
  }
  if (ready != lanes) park({instruction_, lanes & ~ready, instruction.rank, true});
  if (ready == 0) return;
  ++block_.counters().warp_instructions;
  instruction.action(*this, instruction.operands.data(), ready);
  go_to(instruction_ + 1, ready);
}

// Every path is stalled. Those at different instructions with the same opcode may be waiting for each other.
bool Warp::meet_across_instructions() {
  for (const Path& leader : paths_) {
    const Instruction& instruction = program_.code[leader.instruction];
    if (instruction.flow != Flow::kMemberLanes && instruction.flow != Flow::kLiveLanesAnywhere) continue;
    const Mask awaited = awaited_lanes(instruction, first_of(leader.lanes));
    std::vector<Path> group;
    Mask present = 0;
    for (const Path& path : paths_) {
      const Instruction& other = program_.code[path.instruction];
      const Mask lanes = path.lanes & awaited;
      if (lanes != 0 && program_.origins[path.instruction].opcode == program_.origins[leader.instruction].opcode &&
          awaited_lanes(other, first_of(lanes)) == awaited) {
        group.push_back({path.instruction, lanes, path.rank});
        present |= lanes;
      }
    }
    if (present != awaited) continue;
    for (Path& path : paths_) path.lanes &= ~present;
    std::erase_if(paths_, [](const Path& path) { return path.lanes == 0; });
    run_together(group);
    return true;
  }
  return false;
}

// Each path names its own registers, so the instruction runs once on copies of them.
void Warp::run_together(const std::vector<Path>& group) {
  instruction_ = group.front().instruction;
  const Instruction& model = program_.code[instruction_];
  std::vector<Operand> copies(model.operands.size());
  for (U32 index = 0; index < copies.size(); ++index) copies[index] = {2 * index, model.operands[index].wide};
  Mask lanes = 0;
  for (const Path& path : group) {
    lanes |= path.lanes;
    for (std::size_t index = 0; index < copies.size(); ++index) {
      const Operand operand = program_.code[path.instruction].operands[index];
      Lanes<U64> values = registers_.read_any(operand);
      for (U64& value : values) value ^= operand.negated;
      registers_.write_any(copies[index], values, path.lanes);
    }
  }
  block_.counters().warp_instructions += group.size();
  model.action(*this, copies.data(), lanes);
  for (const Path& path : group) {
    instruction_ = path.instruction;
    for (std::size_t index = 0; index < copies.size(); ++index) {
      const Operand operand = program_.code[instruction_].operands[index];
      if (operand.written) registers_.write_any(operand, registers_.read_any(copies[index]), path.lanes);
    }
    go_to(instruction_ + 1, path.lanes);
  }
}

void Warp::report_missing_lanes() {
  const Path& stalled = *std::ranges::min_element(paths_, {}, &Path::rank);
  instruction_ = stalled.instruction;
  const Instruction& instruction = program_.code[instruction_];
  const int lane = first_of(stalled.lanes);
  const Mask missing = awaited_lanes(instruction, lane) & ~stalled.lanes;
  std::string whereabouts;
  for (const Path& path : paths_) {
    if ((path.lanes & missing) == 0) continue;
    whereabouts +=
        formatted("\n  lanes {:#010x} wait in {}", path.lanes & missing, program_.describe(path.instruction));
  }
  if (const Mask gone = missing & ~live_lanes_; gone != 0) {
    whereabouts += formatted("\n  lanes {:#010x} have exited or were never launched", gone);
  }
  const bool is_barrier = instruction.flow == Flow::kLiveLanes || instruction.flow == Flow::kLiveLanesAnywhere;
  lane_fault(lane, CUDA_ERROR_ILLEGAL_INSTRUCTION, "{}: lanes {:#010x} arrived, but lanes {:#010x} never do{}",
             is_barrier ? "divergent barrier" : "missing lanes", stalled.lanes, missing, whereabouts);
}

}  // namespace kernelgen::sim
