#include "codegen/attention/invariant_plan.h"

#include <algorithm>

#include "codegen/attention/argument.h"
#include "codegen/attention/kernels.h"

namespace kernelgen {
namespace {

using kg::ceil_div;
using kg::attention::kStrands;
using std::int64_t;

// Up to this many rows of all heads, each strand gets a block. More rows fill the GPU without.
constexpr int64_t kMostSpreadRows = 4096;

int64_t rows_of_all_heads(const AttentionSpec& spec, const BatchSizes& batch, int64_t rows_each) {
  return batch.sequences * spec.num_kv_heads * rows_each;
}

}  // namespace

int most_invariant_decode_rows(const AttentionSpec& spec, const Machine& machine, const AttentionTilings& tilings,
                               const BatchSizes& batch) {
  const int64_t longest = batch.likely_longest_rows;
  const bool spreading_pays = batch.wants_split(spec, tilings.prefill.tiling.rows(), machine.sm_count) &&
                              rows_of_all_heads(spec, batch, longest) <= kMostSpreadRows;
  if (longest <= 2 * tilings.decode.tiling.rows() || spreading_pays) return static_cast<int>(longest);
  const bool may_hold_decodes = longest == spec.group_size() || (batch.sequences > 1 && !batch.likely_no_history);
  return may_hold_decodes ? spec.group_size() : 0;
}

LaunchBlock invariant_plan(const AttentionSpec& spec, const Machine& machine, const CallView& call,
                           const BatchSizes& batch) {
  const AttentionTilings tilings = tilings_on(machine, spec);
  const int decode_threads = tilings.decode.tiling.threads();
  AttentionArgument argument(spec, call, batch);
  if (batch.sequences == 0) return argument.zeroing_alone(InvariantKernel::kDecode, decode_threads, machine);
  const int decode_rows = most_invariant_decode_rows(spec, machine, tilings, batch);
  const int tile_keys = tilings.prefill.tiling.keys();
  const int64_t run_keys = int64_t{kg::attention::run_tiles(tile_keys)} * tile_keys;
  const int strands = static_cast<int>(std::clamp<int64_t>(ceil_div(batch.key_capacity, run_keys), 1, kStrands));
  const int64_t all_decode_rows = rows_of_all_heads(spec, batch, decode_rows);
  const int spread = decode_rows != 0 && all_decode_rows <= kMostSpreadRows ? strands : 1;

  LaunchBlock block;
  argument.params().most_split_rows = decode_rows;
  argument.params().spread_strands = spread;
  if (strands > 1) {
    // The prefill kernel is done with its totals before the decode kernel writes over them.
    const int64_t total_rows = batch.tokens * spec.num_heads;
    const PartsLayout layout(spec, 0, std::max(total_rows, spread > 1 ? all_decode_rows * spread : 0));
    argument.bind_parts(layout);
    block.workspace_bytes = layout.bytes;
  }
  const auto launch = [&](InvariantKernel kernel, int64_t blocks) {
    block.launches.push_back(argument.launch_of(kernel, blocks));
  };
  if (batch.rows > decode_rows) {
    const int audit_blocks = decode_rows == 0 ? argument.add_audit(tilings.prefill.tiling.threads(), machine) : 0;
    launch(InvariantKernel::kPrefill, batch.prefill_blocks(spec, tilings.prefill.tiling.rows()) + audit_blocks);
  }
  if (decode_rows != 0) {
    const int tiles = ceil_div(decode_rows, tilings.decode.tiling.rows());
    const int audit_blocks = argument.add_audit(decode_threads, machine);
    launch(InvariantKernel::kDecode, batch.sequences * spec.num_kv_heads * tiles * spread + audit_blocks);
  }
  if (spread > 1) {
    launch(InvariantKernel::kCombine,
           ceil_div<int64_t>(all_decode_rows * kg::kWarpSize, kg::attention::kCombineThreads));
  }
  return block;
}

std::uint64_t invariant_workspace_bound(const AttentionSpec& spec, const CallLimits& limits) {
  const int64_t total_rows = limits.tokens * spec.num_heads;
  const int64_t spread_rows = std::min(std::min(total_rows, kMostSpreadRows) * limits.sequences, kMostSpreadRows);
  return PartsLayout(spec, 0, std::max(total_rows, spread_rows * kStrands)).bytes;
}

}  // namespace kernelgen
