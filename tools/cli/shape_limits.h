#pragma once

#include <string_view>

#include "specs/spec.h"
#include "tools/cli/common_options.h"

// Refuses an impossible --shape from its sizes alone, before any tensor is made or any kernel compiled.
namespace kernelgen::cli {

// For a shape that no call of the spec can have.
void check_plannable(const Spec& spec, const Placement& placement, std::string_view shape);

// Also for one whose tensors do not fit in the host's memory, with the outputs in float64 too if `with_reference`.
void check_runnable(const Spec& spec, const Placement& placement, std::string_view shape, bool with_reference);

}  // namespace kernelgen::cli
