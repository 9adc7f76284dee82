#include "codegen/attention/plan.h"

#include <algorithm>
#include <limits>
#include <optional>

#include "codegen/attention/invariant_plan.h"
#include "codegen/attention/kernels.h"
#include "codegen/attention/split_launches.h"
#include "codegen/hopper/prefill.h"

namespace kernelgen {
namespace {

using std::int64_t;

constexpr int kEverySequence = std::numeric_limits<int>::max();

// Every kernel is right for every sequence, so this choice is about speed alone.
struct Division {
  std::optional<AttentionKernel> split_kernel;
  int most_split_rows;

  const AttentionTiling& split_tiling(const AttentionTilings& tilings) const {
    return split_kernel == AttentionKernel::kDecode ? tilings.decode : tilings.extend;
  }
};

Route planned_route(const AttentionSpec& spec, const Machine& machine, const AttentionTilings& tilings,
                    const BatchSizes& batch) {
  if (batch.likely_longest_rows <= tilings.decode.tiling.rows()) return Route::kDecode;
  if (batch.likely_no_history) return Route::kPrefill;
  const bool prefill_would_idle = batch.wants_split(spec, tilings.prefill.tiling.rows(), machine.sm_count);
  if (batch.likely_longest_rows <= tilings.extend.tiling.rows() || prefill_would_idle) return Route::kExtend;
  return batch.sequences == 1 ? Route::kPrefill : Route::kMixed;
}

Division divide(const AttentionSpec& spec, const Machine& machine, const AttentionTilings& tilings,
                const BatchSizes& batch) {
  const Route tuned = machine.choices.route;
  const Route route = tuned != Route::kPlanned ? tuned : planned_route(spec, machine, tilings, batch);
  if (route == Route::kDecode) return {AttentionKernel::kDecode, kEverySequence};
  if (route == Route::kExtend) return {AttentionKernel::kExtend, kEverySequence};
  if (route == Route::kPrefill) return {std::nullopt, 0};
  return {AttentionKernel::kExtend, 2 * tilings.extend.tiling.rows()};
}

}  // namespace

LaunchBlock plan_for(const AttentionSpec& spec, const Machine& machine, const CallView& call) {
  const BatchSizes batch = BatchSizes::of(spec, call);
  if (batch.tokens == 0) return {};
  if (spec.batch_invariant) return invariant_plan(spec, machine, call, batch);

  AttentionArgument argument(spec, call, batch);
  if (batch.sequences == 0) {
    return argument.zeroing_alone(AttentionKernel::kCombine, kg::attention::kCombineThreads, machine);
  }
  const AttentionTilings tilings = tilings_on(machine, spec);
  const Division division = divide(spec, machine, tilings, batch);
  argument.params().most_split_rows = division.most_split_rows;

  LaunchBlock block;
  block.launches.reserve(4);
  if (division.most_split_rows != kEverySequence && tilings.hopper) {
    add_hopper_prefill(block, argument, spec, machine, *tilings.hopper, call, batch);
  } else if (division.most_split_rows != kEverySequence) {
    int64_t blocks = batch.prefill_blocks(spec, tilings.prefill.tiling.rows());
    if (!division.split_kernel) blocks += argument.add_audit(tilings.prefill.tiling.threads(), machine);
    block.launches.push_back(argument.launch_of(AttentionKernel::kPrefill, blocks));
  }
  if (division.split_kernel) {
    const AttentionTiling& chosen = division.split_tiling(tilings);
    SplitLaunches launches(spec, machine, chosen);
    launches.fit(batch.rows / chosen.tiling.rows() + batch.sequences, batch.key_capacity);
    launches.add_to(block, argument, *division.split_kernel, AttentionKernel::kCombine);
  }
  return block;
}

SizeBucket bucket_for(const AttentionSpec& spec, const CallView& call) {
  const BatchSizes batch = BatchSizes::of(spec, call);
  return SizeBucket::of(batch.tokens, batch.sequences, batch.likely_longest_rows / spec.group_size(),
                        batch.likely_longest_keys);
}

AttentionTiling tiling_for_sequence(const AttentionSpec& spec, const Machine& machine, const CallView& call,
                                    int64_t q_len) {
  const BatchSizes batch = BatchSizes::of(spec, call);
  const AttentionTilings tilings = tilings_on(machine, spec);
  const Division division = spec.batch_invariant ? Division{AttentionKernel::kDecode,
                                                            most_invariant_decode_rows(spec, machine, tilings, batch)}
                                                 : divide(spec, machine, tilings, batch);
  return q_len * spec.group_size() <= division.most_split_rows ? division.split_tiling(tilings) : tilings.prefill;
}

// A table may be far wider than its longest sequence, so no bound depends on the limit of the keys.
std::uint64_t workspace_bound_for(const AttentionSpec& spec, const Machine& machine, const CallLimits& limits) {
  if (spec.batch_invariant) return invariant_workspace_bound(spec, limits);
  const AttentionTilings tilings = tilings_on(machine, spec);
  const auto bytes_for = [&](const AttentionTiling& chosen) {
    return SplitLaunches(spec, machine, chosen).parts().bytes;
  };
  return std::max(
      {bytes_for(tilings.decode), bytes_for(tilings.extend), tilings.hopper ? schedule_bytes(limits.sequences) : 0});
}

}  // namespace kernelgen
