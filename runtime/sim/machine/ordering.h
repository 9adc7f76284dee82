#pragma once

#include <vector>

#include "runtime/sim/lanes.h"

namespace kernelgen::sim {

// Vector clocks that say which earlier accesses of a block happen before a thread's next one.
class Ordering {
 public:
  // For each warp or lane, the time before which its accesses are known.
  using Clock = std::array<U32, kMaxWarps>;

  explicit Ordering(int warps) : warps_(warps) {}

  U32 now(int warp) const { return warps_[warp].now; }
  // Whether what `lanes` of `earlier_warp` did at `time` happens before what this lane does now.
  bool precedes(int earlier_warp, Mask lanes, U32 time, int warp, int lane) const {
    if (time < warps_[warp].of_warps[earlier_warp]) return true;
    return earlier_warp == warp && unordered_lanes(lanes, time, warp, lane) == 0;
  }
  // Those of `lanes`, in the same warp, that this lane has not synchronised with since `time`.
  Mask unordered_lanes(Mask lanes, U32 time, int warp, int lane) const;

  void synchronize_warp(int warp);
  void synchronize_lanes(int warp, Mask lanes);
  // Adds what the warp has done and seen to a synchronisation object's clock, for others to acquire.
  void release(int warp, Clock& clock);
  void acquire(int warp, const Clock& clock);

 private:
  struct WarpClocks {
    U32 now = 0;
    Clock of_warps{};
    Lanes<Clock> of_lanes{};
  };

  std::vector<WarpClocks> warps_;
};

}  // namespace kernelgen::sim
