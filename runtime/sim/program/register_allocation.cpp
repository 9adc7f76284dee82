#include "runtime/sim/program/register_allocation.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace kernelgen::sim {
namespace {

constexpr U32 kNone = std::numeric_limits<U32>::max();

struct Lifetime {
  U32 first = kNone;
  U32 last = 0;
  bool read_before_written = false;
  std::vector<U32> needed_by;       // blocks that read the value that they are entered with
  std::vector<U32> overwritten_by;  // blocks that surely write it

  bool is_used() const { return first != kNone; }
  void include(U32 instruction) {
    first = std::min(first, instruction);
    last = std::max(last, instruction);
  }
};

bool ends_with(const std::vector<U32>& blocks, U32 block) { return !blocks.empty() && blocks.back() == block; }

void note_uses(const Instruction& instruction, U32 index, U32 block, std::vector<Lifetime>& lifetimes) {
  const auto note_read = [&](Operand operand) {
    Lifetime& lifetime = lifetimes[operand.row];
    lifetime.include(index);
    if (!ends_with(lifetime.overwritten_by, block) && !ends_with(lifetime.needed_by, block)) {
      lifetime.needed_by.push_back(block);
    }
  };
  if (instruction.guard) note_read(*instruction.guard);
  for (const Operand operand : instruction.operands) {
    if (!operand.written) note_read(operand);
  }
  for (const Operand operand : instruction.operands) {
    Lifetime& lifetime = lifetimes[operand.row];
    lifetime.include(index);
    if (operand.written && !instruction.guard && !ends_with(lifetime.overwritten_by, block)) {
      lifetime.overwritten_by.push_back(block);
    }
  }
}

// Walks back from each read to the writes that can reach it. `visited` holds the last value seen in each block.
void extend_across_blocks(U32 value, Lifetime& lifetime, const std::vector<BasicBlock>& blocks,
                          std::vector<U32>& visited) {
  std::vector<U32> pending = lifetime.needed_by;
  while (!pending.empty()) {
    const U32 block = pending.back();
    pending.pop_back();
    if (std::exchange(visited[block], value) == value) continue;
    lifetime.include(blocks[block].first);
    lifetime.read_before_written |= block == 0;
    for (const U32 predecessor : blocks[block].predecessors) {
      lifetime.include(blocks[predecessor].last);
      if (!std::ranges::binary_search(lifetime.overwritten_by, predecessor)) pending.push_back(predecessor);
    }
  }
}

std::vector<Lifetime> find_lifetimes(const std::vector<Value>& values, const std::vector<BasicBlock>& blocks,
                                     const std::vector<Instruction>& code) {
  std::vector<Lifetime> lifetimes(values.size());
  for (U32 block = 0; block < blocks.size(); ++block) {
    for (U32 index = blocks[block].first; index <= blocks[block].last; ++index) {
      note_uses(code[index], index, block, lifetimes);
    }
  }
  std::vector<U32> visited(blocks.size(), kNone);
  for (U32 value = 0; value < values.size(); ++value) {
    if (values[value].is_variable()) extend_across_blocks(value, lifetimes[value], blocks, visited);
  }
  return lifetimes;
}

// Wide and narrow values never share a row: their lanes lie at different offsets, and lanes diverge.
class RowPool {
 public:
  void take(Operand& place) {
    std::vector<U32>& free = free_[place.wide];
    if (free.empty()) {
      place.row = std::exchange(rows_, rows_ + (place.wide ? 2 : 1));
    } else {
      place.row = free.back();
      free.pop_back();
    }
  }
  void give_back(Operand place) { free_[place.wide].push_back(place.row); }
  U32 rows() const { return rows_; }

 private:
  U32 rows_ = 2 * kScratchOperands;
  std::array<std::vector<U32>, 2> free_;
};

RegisterLayout assign_rows(std::vector<Value>& values, const std::vector<Lifetime>& lifetimes, std::size_t code_size) {
  RegisterLayout layout;
  RowPool pool;
  std::vector<std::vector<U32>> born(code_size);
  std::vector<std::vector<U32>> dying(code_size);
  for (U32 value = 0; value < values.size(); ++value) {
    if (!lifetimes[value].is_used()) continue;
    if (values[value].is_variable()) {
      born[lifetimes[value].first].push_back(value);
      dying[lifetimes[value].last].push_back(value);
    } else {
      pool.take(values[value].place);
      (values[value].constant ? layout.constants : layout.specials).push_back(values[value]);
    }
  }
  for (std::size_t index = 0; index < code_size; ++index) {
    for (const U32 value : born[index]) pool.take(values[value].place);
    for (const U32 value : dying[index]) pool.give_back(values[value].place);
  }
  for (const U32 value : born[0]) {
    if (lifetimes[value].read_before_written) layout.poisoned.push_back(values[value].place);
  }
  layout.rows = pool.rows();
  return layout;
}

}  // namespace

RegisterLayout allocate_registers(std::vector<Value> values, const std::vector<BasicBlock>& blocks,
                                  std::vector<Instruction>& code) {
  RegisterLayout layout = assign_rows(values, find_lifetimes(values, blocks, code), code.size());
  for (Instruction& instruction : code) {
    for (Operand& operand : instruction.operands) operand.row = values[operand.row].place.row;
    if (instruction.guard) instruction.guard->row = values[instruction.guard->row].place.row;
  }
  return layout;
}

}  // namespace kernelgen::sim
