// Times a launch from a sample of its blocks.
#pragma once

#include "tools/tracer/timing.h"

namespace kernelgen::tracer {

struct LaunchTiming {
  double cycles;    // until the last block ends
  double slowdown;  // of those cycles, by the power limit
  Work work;
  U64 traced_blocks;
  double dram_read_bytes;
  double dram_write_bytes;
  Timing critical;  // of the kind of block that takes most of those cycles
};

// Tracing goes on for `budget` instructions, and beyond that only to find where the blocks' work changes.
LaunchTiming time_launch(const Launch& launch, GlobalMemory& memory, const Card& card, double budget);

}  // namespace kernelgen::tracer
