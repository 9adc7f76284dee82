#pragma once

#include "runtime/sim/program/control_flow.h"
#include "runtime/sim/program/program.h"

namespace kernelgen::sim {

// Turns each operand's value number into a row of the register file. PTX has thousands of registers with short lives;
// sharing rows keeps a warp in the host's cache, and leaves only a few to poison when a block starts.
RegisterLayout allocate_registers(std::vector<Value> values, const std::vector<BasicBlock>& blocks,
                                  std::vector<Instruction>& code);

}  // namespace kernelgen::sim
