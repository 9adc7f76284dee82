// What lets a softmax run while the tensor cores are busy.
#pragma once

#include "primitives/warpgroup.cuh"

namespace kg::hopper {

// Takes the output's place in a softmax while a product still writes it.
struct Rescaling {
  float factors[2];
  bool is_due = false;  // the same in all lanes

  void scale_row(int slot, float factor) {
    factors[slot] = factor;
    is_due = true;
  }

  template <class Output>
  void apply_to(Output& output) const {
    if (!is_due) return;
    output.scale_row(0, factors[0]);
    output.scale_row(1, factors[1]);
  }
};

// Warpgroups start their products in turn. Left alone they would fall into step, and all do their softmax at once.
// It uses the named barriers from 1 to kGroups.
template <int kGroups>
struct Turns {
  int group;

  void begin() const {
    if (group == kGroups - 1) pass();
  }
  void wait() const {
    if constexpr (kGroups > 1) barrier_of(group).sync();
  }
  void pass() const {
    if constexpr (kGroups > 1) barrier_of(group == kGroups - 1 ? 0 : group + 1).arrive();
  }
  void end() const {
    if (group == 0) wait();
  }

 private:
  static NamedBarrier<2 * kGroupThreads> barrier_of(int owner) { return {1 + owner}; }
};

}  // namespace kg::hopper
