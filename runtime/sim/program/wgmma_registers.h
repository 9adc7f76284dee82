#pragma once

#include "runtime/sim/program/program.h"

namespace kernelgen::sim {

// Numbers the registers that a wgmma uses, directly or through plain movs, and makes each instruction that touches one
// tell the warp's WgmmaQueue first. Other instructions pay nothing. Call it before registers share rows.
void watch_wgmma_registers(const std::vector<Value>& values, Program& program);

}  // namespace kernelgen::sim
