#pragma once

#include <cstdint>

#include "codegen/launch_block.h"
#include "specs/spec.h"

namespace kernelgen {

// Checks the shape against the spec, then picks kernels from its set and lays out their grids and arguments.
LaunchBlock plan_launch(const Spec& spec, const Machine& machine, const CallShape& shape);

// These two take a call that has passed check_shape.
LaunchBlock plan_checked(const Spec& spec, const Machine& machine, const CallView& call);
SizeBucket size_bucket(const Spec& spec, const CallView& call);

// No launch block within the limits needs a larger workspace.
std::uint64_t workspace_bound(const Spec& spec, const Machine& machine, const CallLimits& limits);

}  // namespace kernelgen
