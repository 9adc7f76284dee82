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
struct Route {
  std::optional<AttentionKernel> split_kernel;
  int most_split_rows;

  const AttentionTiling& split_tiling(const AttentionTilings& tilings) const {
    return split_kernel == AttentionKernel::kDecode ? tilings.decode : tilings.extend;
  }
};

Route choose_route(const AttentionSpec& spec, const Machine& machine, const AttentionTilings& tilings,
                   const BatchSizes& batch) {
  if (batch.likely_longest_rows <= tilings.decode.tiling.rows()) return {AttentionKernel::kDecode, kEverySequence};
  if (batch.likely_no_history) return {std::nullopt, 0};
  const int extend_rows = tilings.extend.tiling.rows();
  const bool prefill_would_idle = batch.wants_split(spec, tilings.prefill.tiling.rows(), machine.sm_count);
  if (batch.likely_longest_rows <= extend_rows || prefill_would_idle) return {AttentionKernel::kExtend, kEverySequence};
  if (batch.sequences == 1) return {std::nullopt, 0};
  return {AttentionKernel::kExtend, 2 * extend_rows};
}

}  // namespace

LaunchBlock plan_for(const AttentionSpec& spec, const Machine& machine, const CallView& call) {
  const BatchSizes batch = BatchSizes::of(spec, call);
  if (batch.empty()) return {};
  if (spec.batch_invariant) return invariant_plan(spec, machine, call, batch);

  const AttentionTilings tilings = choose_tilings(spec, machine.target);
  const Route route = choose_route(spec, machine, tilings, batch);
  AttentionArgument argument(spec, call, batch);
  argument.params().most_split_rows = route.most_split_rows;

  LaunchBlock block;
  block.launches.reserve(4);
  if (route.most_split_rows != kEverySequence && tilings.hopper) {
    add_hopper_prefill(block, argument, spec, machine, *tilings.hopper, call, batch);
  } else if (route.most_split_rows != kEverySequence) {
    const int64_t blocks = batch.prefill_blocks(spec, tilings.prefill.tiling.rows());
    block.launches.push_back(argument.launch_of(AttentionKernel::kPrefill, blocks));
  }
  if (route.split_kernel) {
    const AttentionTiling& chosen = route.split_tiling(tilings);
    SplitLaunches launches(spec, machine, chosen);
    launches.fit(batch.rows / chosen.tiling.rows() + batch.sequences, batch.key_capacity);
    launches.add_to(block, argument, *route.split_kernel, AttentionKernel::kCombine);
  }
  return block;
}

AttentionTiling tiling_for_sequence(const AttentionSpec& spec, const Machine& machine, const CallView& call,
                                    int64_t q_len) {
  const BatchSizes batch = BatchSizes::of(spec, call);
  const AttentionTilings tilings = choose_tilings(spec, machine.target);
  const Route route = spec.batch_invariant
                          ? Route{AttentionKernel::kDecode, most_invariant_decode_rows(spec, machine, tilings, batch)}
                          : choose_route(spec, machine, tilings, batch);
  return q_len * spec.group_size() <= route.most_split_rows ? route.split_tiling(tilings) : tilings.prefill;
}

// A table may be far wider than its longest sequence, so no bound depends on the limit of the keys.
std::uint64_t workspace_bound_for(const AttentionSpec& spec, const Machine& machine, const CallLimits& limits) {
  if (spec.batch_invariant) return invariant_workspace_bound(spec, limits);
  const AttentionTilings tilings = choose_tilings(spec, machine.target);
  const auto bytes_for = [&](const AttentionTiling& chosen) {
    return SplitLaunches(spec, machine, chosen).parts().bytes;
  };
  return std::max(
      {bytes_for(tilings.decode), bytes_for(tilings.extend), tilings.hopper ? schedule_bytes(limits.sequences) : 0});
}

}  // namespace kernelgen
