#pragma once

#include <vector>

#include "tools/cli/tune/trials.h"

namespace kernelgen::cli {

// Times a knob's candidates at the shapes, on top of `others`, and gives each its verdict. `findings` are those of
// CheckedShape::inspect, in the knob's order; only the right ones compete. Exactly one comes back chosen: the default,
// unless another beats it by more than noise at one shape and loses by more than noise at none, twice over.
// Fails if the default is wrong.
std::vector<Finding> hold_contest(const TrialGround& ground, const Knob& knob, std::vector<Finding> findings,
                                  const Choices& others, const std::vector<TimedShape*>& shapes);

}  // namespace kernelgen::cli
