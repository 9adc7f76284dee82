#pragma once

#include <string>
#include <vector>

#include "tools/cli/tune/trials.h"

namespace kernelgen::cli {

struct SearchResult {
  Tuning tuning;
  std::vector<Finding> findings;
};

// Settles one knob at a time: first the kernels, over all the shapes, then the planner's choices for each bucket. What
// `earlier` says of other knobs, kernels and buckets is kept, but for buckets whose kernels are replaced.
SearchResult search(const TrialGround& ground, const std::vector<Knob>& knobs, const std::vector<std::string>& shapes,
                    Tuning earlier);

}  // namespace kernelgen::cli
