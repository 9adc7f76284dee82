#pragma once

#include <vector>

#include "runtime/sim/lanes.h"

namespace kernelgen::sim {

// What some lanes of an agent did at one time. The agents are a block's warps and, numbered after them, its mbarriers,
// which stand for the copies that complete on them.
struct Event {
  int agent;
  Mask lanes;  // none if the agent acted as one, so that any of its lanes can vouch for the event
  U32 time;

  bool is_covered_by(Mask known) const { return known != 0 && (lanes & ~known) == 0; }
};

// A vector clock: for each agent, or some of a warp's lanes, the time before which its events are known.
class Clock {
 public:
  bool covers_all_lanes(int agent, U32 time) const { return agent < std::ssize(times_) && time < times_[agent]; }
  Mask known_lanes(int agent, U32 time) const;

  void raise(int agent, Mask lanes, U32 time);
  void join(const Clock& other);
  void clear() {
    times_.clear();
    parts_.clear();
  }

 private:
  void drop_covered_parts();

  std::vector<U32> times_;
  std::vector<Event> parts_;  // lanes that are known for longer than their warp; no lane is in two
};

}  // namespace kernelgen::sim
