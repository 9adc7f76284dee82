#pragma once

#include "runtime/sim/lanes.h"

namespace kernelgen::sim {

// Where a 16-byte piece lies under a swizzle of 32, 64 or 128 bytes; 16 is none. The pattern follows the shared address
// itself, not the distance from a tile's start.
constexpr U32 swizzled(U32 address, U32 swizzle_bytes) { return address ^ (address >> 3 & (swizzle_bytes - 16)); }

}  // namespace kernelgen::sim
