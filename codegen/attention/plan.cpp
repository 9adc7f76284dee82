#include "codegen/attention/plan.h"

#include <algorithm>
#include <limits>
#include <optional>

#include "codegen/argument_builder.h"
#include "codegen/attention/kernels.h"
#include "codegen/attention/tiling.h"
#include "specs/shape_check.h"
#include "support/error.h"
#include "templates/attention/params.cuh"

namespace kernelgen {
namespace {

using kg::ceil_div;
using kg::attention::Params;
using std::int64_t;

constexpr int kEverySequence = std::numeric_limits<int>::max();

// What the shape tells of the batch. The lengths themselves are on the device.
struct BatchSizes {
  int64_t tokens;
  int64_t sequences;
  int64_t key_capacity;
  int64_t rows;  // for each KV head
  // Guesses, which may pick a kernel but must never change a result.
  int64_t likely_longest_rows;
  int64_t likely_longest_keys;
  bool likely_no_history;
};

BatchSizes sizes_of(const AttentionSpec& spec, const CallView& call) {
  BatchSizes batch{call["q"].sizes[0], call["cu_seqlens_q"].sizes[0] - 1};
  batch.key_capacity =
      spec.page_size ? std::min(call["block_table"].sizes[1] * *spec.page_size, kMaxCount) : call["k"].sizes[0];
  batch.rows = batch.tokens * spec.group_size();

  const int64_t q_hint = call.shape().max_q_len;
  const int64_t kv_hint = call.shape().max_kv_len;
  const int64_t unhinted_longest = batch.tokens <= batch.sequences ? 1 : batch.tokens;
  batch.likely_longest_rows = (q_hint != 0 ? std::min(q_hint, batch.tokens) : unhinted_longest) * spec.group_size();
  batch.likely_longest_keys = kv_hint != 0 ? std::min(kv_hint, batch.key_capacity) : batch.key_capacity;
  if (spec.sliding_window) {
    batch.likely_longest_keys = std::min(batch.likely_longest_keys, *spec.sliding_window + batch.tokens);
  }
  batch.likely_no_history = !spec.page_size && batch.key_capacity <= batch.tokens;
  return batch;
}

// Every kernel is right for every sequence, so this choice is about speed alone.
struct Route {
  std::optional<AttentionKernel> split_kernel;
  int most_split_rows;
};

Route choose_route(const AttentionSpec& spec, const Machine& machine, const AttentionTilings& tilings,
                   const BatchSizes& batch) {
  if (batch.likely_longest_rows <= tilings.decode.tiling.rows()) return {AttentionKernel::kDecode, kEverySequence};
  if (batch.likely_no_history) return {std::nullopt, 0};
  const int extend_rows = tilings.extend.tiling.rows();
  const int64_t prefill_blocks = ceil_div<int64_t>(batch.rows, tilings.prefill.tiling.rows()) * spec.num_kv_heads;
  const bool prefill_would_idle = prefill_blocks < machine.sm_count && batch.likely_longest_keys >= 4 * batch.tokens;
  if (batch.likely_longest_rows <= extend_rows || prefill_would_idle) return {AttentionKernel::kExtend, kEverySequence};
  if (batch.sequences == 1) return {std::nullopt, 0};
  return {AttentionKernel::kExtend, 2 * extend_rows};
}

// One wave of blocks, or fewer if the shape has not the work for them.
int64_t split_blocks(const AttentionSpec& spec, const Machine& machine, const AttentionTiling& chosen,
                     const CallLimits& limits) {
  const int64_t wave = int64_t{machine.sm_count} * chosen.blocks_per_sm;
  const int64_t tiles = std::min(limits.tokens * spec.group_size() / chosen.tiling.rows() + limits.sequences, wave);
  const int64_t steps = tiles * spec.num_kv_heads * (1 + ceil_div<int64_t>(limits.kv_len, chosen.tiling.keys()));
  return std::min(wave, ceil_div<int64_t>(steps, kg::attention::kMinBlockSteps));
}

// Byte offsets of the arrays of kg::attention::Parts.
struct WorkspaceLayout {
  std::uint64_t statistics;
  std::uint64_t outputs;
  std::uint64_t bytes;

  WorkspaceLayout(const AttentionSpec& spec, int64_t blocks, int tile_rows) {
    const std::uint64_t slots = blocks * kg::attention::kPartSlotsPerBlock;
    statistics = kg::round_up(slots * sizeof(kg::attention::PartRecord), kWorkspaceAlignment);
    outputs = kg::round_up(statistics + slots * tile_rows * 2 * sizeof(float), kWorkspaceAlignment);
    bytes = outputs + slots * tile_rows * spec.v_head_dim * sizeof(float);
  }
};

class AttentionArgument : public ArgumentBuilder<Params> {
 public:
  AttentionArgument(const AttentionSpec& spec, const CallView& call, const BatchSizes& batch) : ArgumentBuilder(call) {
    bind_heads(params().q, "q");
    bind_heads(params().out, "out");
    bind_heads(params().lse, "lse");
    bind(params().cu_seqlens_q, "cu_seqlens_q");
    if (spec.page_size) {
      params().page_count = static_cast<int>(bind_pages(params().k, "k_cache").sizes[0]);
      bind_pages(params().v, "v_cache");
      bind(params().kv_extents, "seq_lens");
      params().block_table_stride = bind(params().block_table, "block_table").byte_stride(0);
    } else {
      bind_heads(params().k.first_page, "k");
      bind_heads(params().v.first_page, "v");
      bind(params().kv_extents, "cu_seqlens_k");
    }
    if (spec.is_fp8()) {
      bind_scales(params().k_scale, "k_scale");
      bind_scales(params().v_scale, "v_scale");
    }
    params().sequence_count = static_cast<int>(batch.sequences);
    params().token_count = static_cast<int>(batch.tokens);
    params().key_capacity = static_cast<int>(batch.key_capacity);
  }

  void bind_parts(const WorkspaceLayout& layout, int tile_rows) {
    bind_workspace(params().parts.records, 0);
    bind_workspace(params().parts.statistics, layout.statistics);
    bind_workspace(params().parts.outputs, layout.outputs);
    params().parts.rows_per_slot = tile_rows;
  }

  KernelLaunch launch_of(AttentionKernel kernel, int64_t blocks) const {
    return {static_cast<std::uint32_t>(kernel), static_cast<std::uint32_t>(blocks), packed()};
  }
};

void check_counts(const AttentionSpec& spec, const BatchSizes& batch) {
  if ((batch.tokens + batch.sequences) * spec.num_heads > kMaxCount) {
    refuse("q: {} tokens in {} sequences are too many for one call; (T + B) x num_heads can be {} at most",
           batch.tokens, batch.sequences, kMaxCount);
  }
}

}  // namespace

LaunchBlock plan_for(const AttentionSpec& spec, const Machine& machine, const CallView& call) {
  const BatchSizes batch = sizes_of(spec, call);
  check_counts(spec, batch);
  if (batch.tokens == 0 || batch.sequences == 0) return {};

  const AttentionTilings tilings = choose_tilings(spec, machine.target);
  const Route route = choose_route(spec, machine, tilings, batch);
  AttentionArgument argument(spec, call, batch);
  argument.params().most_split_rows = route.most_split_rows;

  LaunchBlock block;
  if (route.most_split_rows != kEverySequence) {
    const int64_t tiles = ceil_div<int64_t>(batch.rows, tilings.prefill.tiling.rows()) + batch.sequences - 1;
    block.launches.push_back(argument.launch_of(AttentionKernel::kPrefill, tiles * spec.num_kv_heads));
  }
  if (route.split_kernel) {
    const AttentionTiling& chosen = route.split_kernel == AttentionKernel::kDecode ? tilings.decode : tilings.extend;
    const int64_t blocks = split_blocks(spec, machine, chosen, {batch.tokens, batch.sequences, batch.key_capacity});
    const WorkspaceLayout layout(spec, blocks, chosen.tiling.rows());
    argument.bind_parts(layout, chosen.tiling.rows());
    block.launches.push_back(argument.launch_of(*route.split_kernel, blocks));
    block.launches.push_back(argument.launch_of(AttentionKernel::kCombine, blocks * kg::attention::kPartSlotsPerBlock));
    block.workspace_bytes = layout.bytes;
  }
  return block;
}

// A table may be far wider than its longest sequence, so the bound is a whole wave whatever the limits.
std::uint64_t workspace_bound_for(const AttentionSpec& spec, const Machine& machine, const CallLimits& /*limits*/) {
  const AttentionTilings tilings = choose_tilings(spec, machine.target);
  const auto bytes_for = [&](const AttentionTiling& chosen) {
    return WorkspaceLayout(spec, int64_t{machine.sm_count} * chosen.blocks_per_sm, chosen.tiling.rows()).bytes;
  };
  return std::max(bytes_for(tilings.decode), bytes_for(tilings.extend));
}

}  // namespace kernelgen
