#include "runtime/sim/machine/clock.h"

#include <algorithm>

namespace kernelgen::sim {

Mask Clock::known_lanes(int agent, U32 time) const {
  if (covers_all_lanes(agent, time)) return kAllLanes;
  Mask known = 0;
  for (const Event& part : parts_) known |= part.agent == agent && time < part.time ? part.lanes : 0;
  return known;
}

void Clock::raise(int agent, Mask lanes, U32 time) {
  if (covers_all_lanes(agent, time - 1)) return;
  if (lanes == kAllLanes) {
    if (agent >= std::ssize(times_)) times_.resize(agent + 1);
    times_[agent] = time;
  } else {
    lanes &= ~known_lanes(agent, time - 1);
    if (lanes == 0) return;
    for (Event& part : parts_) part.lanes &= part.agent == agent ? ~lanes : kAllLanes;
    parts_.push_back({agent, lanes, time});
  }
  drop_covered_parts();
}

void Clock::join(const Clock& other) {
  if (times_.size() < other.times_.size()) times_.resize(other.times_.size());
  for (std::size_t agent = 0; agent < other.times_.size(); ++agent) {
    times_[agent] = std::max(times_[agent], other.times_[agent]);
  }
  drop_covered_parts();
  for (const Event& part : other.parts_) raise(part.agent, part.lanes, part.time);
}

void Clock::drop_covered_parts() {
  std::erase_if(parts_,
                [&](const Event& part) { return part.lanes == 0 || covers_all_lanes(part.agent, part.time - 1); });
}

}  // namespace kernelgen::sim
