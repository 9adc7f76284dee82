#pragma once

#include <vector>

#include "runtime/sim/program/instruction.h"

namespace kernelgen::sim {

struct BasicBlock {
  U32 first;
  U32 last;
  std::vector<U32> successors;
  std::vector<U32> predecessors;
};

// In the order of the code. Marks the instructions that start one.
std::vector<BasicBlock> find_basic_blocks(std::vector<Instruction>& code);

// Ranks instructions so that a branch's sides come before their join and a loop's body before its exits, wherever the
// compiler put them.
void rank_instructions(const std::vector<BasicBlock>& blocks, std::vector<Instruction>& code);

}  // namespace kernelgen::sim
