#pragma once

#include <cstdint>

#include "runtime/driver/driver.h"
#include "support/target.h"

namespace kernelgen::sim {

struct Counters {
  std::uint64_t launches = 0;
  std::uint64_t warp_instructions = 0;
  std::uint64_t mma_flops = 0;
  // The 32-byte sectors that each warp instruction touches.
  std::uint64_t global_read_bytes = 0;
  std::uint64_t global_write_bytes = 0;
  // Their ratio is the cost of bank conflicts.
  std::uint64_t shared_wavefronts = 0;
  std::uint64_t ideal_shared_wavefronts = 0;
  // Blocks that ran at least one MMA.
  std::uint64_t mma_blocks = 0;
};

// Executes PTX on the calling thread, before the launch returns. Device addresses are host addresses.
const Driver& driver();

// The ordinal, in driver(), of a simulated GPU. The same arguments give the same device.
int device_ordinal(const Target& target, int sm_count);

// The work of this thread's launches since it last asked.
Counters take_counters();

}  // namespace kernelgen::sim
