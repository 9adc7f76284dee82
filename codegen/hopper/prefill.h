#pragma once

#include <cstdint>

#include "codegen/attention/argument.h"
#include "codegen/kernel_stub.h"

namespace kernelgen {

// `stub` has the constants of attention's main loop.
GeneratedKernel hopper_prefill_kernel(KernelStub stub, const kg::hopper::Layout& layout);
GeneratedKernel hopper_schedule_kernel(const AttentionSpec& spec, const kg::hopper::Layout& layout);

// Adds the launch of the prefill kernel, and before it that of the schedule if the call needs one.
void add_hopper_prefill(LaunchBlock& block, AttentionArgument argument, const AttentionSpec& spec,
                        const Machine& machine, const kg::hopper::Layout& layout, const CallView& call,
                        const BatchSizes& batch);

std::uint64_t schedule_bytes(std::int64_t sequences);

}  // namespace kernelgen
