#pragma once

#include <cstdint>

#include "codegen/attention/batch.h"
#include "codegen/attention/tiling.h"
#include "codegen/launch_block.h"

// Plans for `batch_invariant` specs. No choice made here changes a bit of the result.
namespace kernelgen {

// Sequences with no more rows than this go to the decode kernel, and the others to the prefill kernel.
int most_invariant_decode_rows(const AttentionSpec& spec, const Machine& machine, const AttentionTilings& tilings,
                               const BatchSizes& batch);

LaunchBlock invariant_plan(const AttentionSpec& spec, const Machine& machine, const CallView& call,
                           const BatchSizes& batch);

std::uint64_t invariant_workspace_bound(const AttentionSpec& spec, const CallLimits& limits);

}  // namespace kernelgen
