#pragma once

#include <cstdint>

#include "codegen/launch_block.h"
#include "specs/kda.h"

namespace kernelgen {

LaunchBlock plan_for(const KdaSpec& spec, const Machine& machine, const CallView& call);

std::uint64_t workspace_bound_for(const KdaSpec& spec, const Machine& machine, const CallLimits& limits);

}  // namespace kernelgen
