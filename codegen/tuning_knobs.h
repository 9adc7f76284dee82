#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "codegen/launch_block.h"
#include "specs/spec.h"

namespace kernelgen {

// All that the candidates can set.
struct TunedSettings {
  std::shared_ptr<const AttentionTilings> tilings;  // of an attention spec
  PlanChoices plan;
};

struct Candidate {
  std::string name;  // stored on disk, so it must keep its meaning between releases
  std::function<void(TunedSettings&)> apply;
};

// One decision that tuning can make.
struct Knob {
  std::string name;
  std::vector<Candidate> candidates;  // the default first
  std::string kernel;                 // that it replaces for every shape; empty for a choice of the planner
  std::string route;                  // the candidate of the knob "route" that brings it into play, if it needs one

  bool replaces_kernel() const { return !kernel.empty(); }
};

// Those that replace kernels come first. Empty if there is nothing to tune.
std::vector<Knob> knobs_of(const Spec& spec, const Target& target);

}  // namespace kernelgen
