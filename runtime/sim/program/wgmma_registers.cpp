#include "runtime/sim/program/wgmma_registers.h"

#include <map>

#include "runtime/sim/machine/warp.h"

namespace kernelgen::sim {

struct WatchedInstruction {
  Action action;
  Role role;
  std::vector<U32> read;  // for a wgmma, its A registers
  std::vector<U32> written;

  void run(Warp& warp, const Operand* operands, Mask lanes) const {
    WgmmaQueue& queue = warp.wgmmas();
    if (role == Role::kWgmma) {
      queue.claim(warp.instruction(), written, read);
    } else if (role == Role::kCopy) {
      queue.copy(written[0], read);
    } else {
      queue.access(warp.instruction(), read, written);
    }
    action(warp, operands, lanes);
  }
};

namespace {

using Numbers = std::map<U32, U32>;

// A wgmma's operands are its accumulators, A's registers if it has them, and from the first descriptor on, others.
std::span<const Operand> watched_operands(const Instruction& instruction) {
  std::size_t count = instruction.role == Role::kWgmma ? 0 : instruction.operands.size();
  while (count < instruction.operands.size() && !instruction.operands[count].wide) ++count;
  return {instruction.operands.data(), count};
}

Numbers number_registers(const std::vector<Value>& values, const std::vector<Instruction>& code) {
  Numbers numbers;
  const auto add_operands = [&](const Instruction& instruction) {
    for (const Operand operand : watched_operands(instruction)) {
      if (values[operand.row].is_variable()) numbers.emplace(U32{operand.row}, numbers.size());
    }
  };
  for (const Instruction& instruction : code) {
    if (instruction.role == Role::kWgmma) add_operands(instruction);
  }
  for (std::size_t known = 0; known != numbers.size();) {
    known = numbers.size();
    for (const Instruction& move : code) {
      if (move.role != Role::kCopy) continue;
      if (numbers.contains(move.operands[0].row) || numbers.contains(move.operands[1].row)) add_operands(move);
    }
  }
  return numbers;
}

}  // namespace

void watch_wgmma_registers(const std::vector<Value>& values, Program& program) {
  const Numbers numbers = number_registers(values, program.code);
  program.wgmma_registers = static_cast<U32>(numbers.size());
  if (numbers.empty()) return;
  for (Instruction& instruction : program.code) {
    WatchedInstruction watched{instruction.action, instruction.role, {}, {}};
    for (const Operand operand : watched_operands(instruction)) {
      const auto found = numbers.find(operand.row);
      if (found != numbers.end()) (operand.written ? watched.written : watched.read).push_back(found->second);
    }
    if (instruction.jumps() || (watched.read.empty() && watched.written.empty())) continue;
    program.watched.push_back(std::make_shared<const WatchedInstruction>(std::move(watched)));
    instruction.action =
        Action::plain([kept = program.watched.back().get()](Warp& warp, const Operand* operands, Mask lanes) {
          kept->run(warp, operands, lanes);
        });
  }
}

}  // namespace kernelgen::sim
