#include "runtime/sim/machine/ordering.h"

#include <algorithm>

namespace kernelgen::sim {
namespace {

void join(Ordering::Clock& clock, const Ordering::Clock& other) {
  for (std::size_t index = 0; index < clock.size(); ++index) clock[index] = std::max(clock[index], other[index]);
}

}  // namespace

Mask Ordering::unordered_lanes(Mask lanes, U32 time, int warp, int lane) const {
  Mask unordered = 0;
  for (const int other : Members(lanes & ~bit(lane))) {
    if (time >= warps_[warp].of_lanes[lane][other]) unordered |= bit(other);
  }
  return unordered;
}

void Ordering::synchronize_warp(int warp) { warps_[warp].of_warps[warp] = ++warps_[warp].now; }

void Ordering::synchronize_lanes(int warp, Mask lanes) {
  WarpClocks& clocks = warps_[warp];
  ++clocks.now;
  Clock common{};
  for (const int lane : Members(lanes)) {
    join(common, clocks.of_lanes[lane]);
    common[lane] = clocks.now;
  }
  for (const int lane : Members(lanes)) clocks.of_lanes[lane] = common;
}

void Ordering::release(int warp, Clock& clock) {
  join(clock, warps_[warp].of_warps);
  clock[warp] = ++warps_[warp].now;
}

void Ordering::acquire(int warp, const Clock& clock) { join(warps_[warp].of_warps, clock); }

}  // namespace kernelgen::sim
