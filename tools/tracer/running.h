// What a traced instruction acts on.
#pragma once

#include "tools/tracer/block.h"

namespace kernelgen::tracer {

inline constexpr U32 kSharedBytes = 256 << 10;

// Lanes at the same instruction.
struct Path {
  U32 instruction;
  Mask lanes;
};

struct RunningWarp {
  Registers registers;
  int index;
  std::vector<Path> paths{{0, kAllLanes}};
  Mask live = kAllLanes;
  std::vector<U32> wgmma_groups;
  U32 awaited_round = 0;  // of a barrier
  U32 barrier_result = 0;
  std::vector<std::byte> local;
};

// The warp whose turn it is, the step that it is taking, and the block's trace so far.
struct Running {
  RunningWarp* warp = nullptr;
  Step step{};
  Trace trace;

  Registers& registers() const { return warp->registers; }
  const Row& row(const Value& value) const { return registers()[value.row]; }

  Row offsets(const Address& address) const {
    const Row& base = row(address.base);
    const U32 rest = row(address.uniform)[0] + static_cast<U32>(address.offset);
    Row result;
    for (int lane = 0; lane < kWarpSize; ++lane) result[lane] = (base[lane] * address.scale + rest) % kSharedBytes;
    return result;
  }

  Addresses pointers(const Address& address) const {
    const U64 rest = registers().pair(address.uniform, 0) + address.offset;
    const Value base{address.base.row, address.narrow ? kZeroRow : address.base.high};
    Addresses result;
    for (int lane = 0; lane < kWarpSize; ++lane) result[lane] = registers().pair(base, lane) + rest;
    return result;
  }
};

}  // namespace kernelgen::tracer
