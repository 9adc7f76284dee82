// MLA's kernel set and planner, on every architecture.

#include "codegen/mla/plan.h"

#include <optional>

#include "codegen/attention/attention.h"
#include "codegen/tensor_map.h"

namespace kernelgen {
namespace {

using kg::attention::kCombineThreads;
using kg::mla::kMostDecodeTokens;

// So that the audit of a large batch is not held up by the registers of the merge.
constexpr int kCombineBlocksPerSm = 4;

KernelStub combine_config(const MlaSpec& spec) {
  KernelStub stub;
  stub.element_type("Element", spec.dtype);
  stub.constant("kGroupSize", spec.num_heads);
  stub.constant("kValueDim", spec.kv_lora_rank);
  stub.constant("kScale", spec.scale);
  stub.constant("kPageSize", spec.page_size);
  stub.constant("kListedKeys", spec.topk.value_or(0));
  return stub;
}

GeneratedKernel emit(const MlaSpec& spec, const MlaLoop& loop, const char* function, const char* name) {
  KernelStub stub = combine_config(spec);
  stub.kv_format(spec.kv_format);
  stub.constant("kHeadDim", spec.width());
  stub.constant("kTokenBytes", spec.token_bytes());
  stub.constant("kAlignment", spec.token_alignment());
  stub.constant("kBoxKeys", loop.box_keys);
  stub.constant("kg::attention::Tiling", "kTiling", initialiser(loop.tiling));
  return stub.finish({formatted("mla/{}.cuh", loop.architecture), formatted("{}::{}", loop.architecture, function),
                      name, loop.threads, 1, loop.shared_bytes, loop.tiles,
                      loop.box_keys != 0 ? "MappedParams" : "Params"});
}

// Channels, the one KV head, tokens and pages. A box is a swizzled panel.
TensorMapShape map_of(const TensorLayout& cache, int box_keys) {
  return {.element_bytes = bytes_of(cache.dtype),
          .rank = 4,
          .sizes = {cache.sizes[2], 1, cache.sizes[1], cache.sizes[0]},
          .byte_strides = {0, 0, cache.byte_stride(1), cache.byte_stride(0)},
          .box = {kg::kPanelColumns, 1, box_keys, 1},
          .swizzle_bytes = kg::kPanelBytes};
}

class MlaArgument : public TiledArgument<kg::mla::Params> {
 public:
  MlaArgument(const MlaSpec& spec, const CallView& call, const BatchSizes& batch)
      : TiledArgument(MlaSpec::kOp, call, batch) {
    params().page_count = static_cast<int>(bind_pages(params().k, "kv_cache").sizes[0]);
    bind_dense_table();
    if (!spec.topk) return;
    bind_matrix(params().indices, "indices", 0);
    audit_rows(batch.tokens, *spec.topk);
  }
};

class Mla final : public Implementation {
 public:
  Mla(const MlaSpec& spec, const Target& target, const MlaLoop& loop)
      : spec_(spec), split_(add_loop(loop, "split_kv", spec.topk ? "mla_sparse" : "mla_extend")) {
    std::vector<std::pair<std::string, Route>> routes;
    if (!spec.topk) {
      prefill_ = add_loop(loop, "prefill", "mla_prefill");
      routes = {{"extend", Route::kExtend}, {"prefill", Route::kPrefill}, {"mixed", Route::kMixed}};
    }
    if (!spec.topk && spec.num_heads <= kMlaWarpRows) {
      narrow_ = add_loop(mla_sm80_loop(spec, target, /*is_narrow=*/true), "split_kv", "mla_decode");
      routes.emplace(routes.begin(), "decode", Route::kDecode);
    }
    add_knob(route_knob(std::move(routes)));
    add_knob(waves_knob({1, 2, 3, 6, 8}));
  }

  LaunchBlock plan(const Machine& machine, const CallView& call) const override {
    const BatchSizes batch = BatchSizes::of(as_attention_, call);
    if (batch.tokens == 0) return {};
    MlaArgument argument(spec_, call, batch);
    if (batch.sequences == 0) return argument.zeroing_alone(combine_, kCombineThreads, machine);
    const int split_rows = most_split_rows(machine, batch);
    argument.params().most_split_rows = split_rows;

    LaunchBlock block;
    if (split_rows != kEverySequence) {
      std::int64_t blocks = batch.prefill_blocks(as_attention_, prefill_->tiling.rows());
      if (split_rows == 0) blocks += argument.add_audit(prefill_->tiling.threads(), machine);
      block.launches.push_back(launch_of(*prefill_, argument, call, blocks));
    }
    if (split_rows == 0) return block;
    const Kernel& kernel = split_kernel(machine.choices.route, batch);
    const SplitKvGrid grid = grid_of(kernel.tiling, machine, batch, /*takes_all=*/split_rows == kEverySequence);
    const PartialsLayout layout(as_attention_, grid);
    argument.bind_partials(layout);
    argument.split_among(grid);
    block.workspace_bytes = layout.bytes;
    block.launches.push_back(launch_of(kernel, argument, call, grid.blocks));
    block.launches.push_back(argument.combine_launch(combine_, machine));
    return block;
  }

  std::uint64_t workspace_bound(const Machine& machine, const CallLimits& /*limits*/) const override {
    return PartialsLayout(as_attention_, SplitKvGrid::wave(machine, split_.tiling.rows(), 1)).bytes;
  }

  SizeBucket bucket(const CallView& call) const override {
    return BatchSizes::of(as_attention_, call).bucket(as_attention_);
  }

 private:
  struct Kernel {
    KernelId id;
    kg::attention::Tiling tiling;
    int box_keys;
  };

  // Without a map the kernel loads every tile by cp.async.
  static KernelLaunch launch_of(const Kernel& kernel, const MlaArgument& argument, const CallView& call,
                                std::int64_t blocks) {
    if (kernel.box_keys == 0) return argument.launch_of(kernel.id, blocks);
    TiledArgument<kg::mla::MappedParams> mapped(argument);
    if (const TensorMapShape map = map_of(call["kv_cache"], kernel.box_keys); map.describable()) {
      mapped.bind_tensor_map(mapped.params().map, "kv_cache", map);
      mapped.params().has_map = 1;
    }
    return mapped.launch_of(kernel.id, blocks);
  }

  Kernel add_loop(const MlaLoop& loop, const char* function, const char* name) {
    return {add_kernel([=, this] { return emit(spec_, loop, function, name); }), loop.tiling, loop.box_keys};
  }

  // Sequences with no more rows than this are split over their keys. Any choice gives the right result.
  int most_split_rows(const Machine& machine, const BatchSizes& batch) const {
    if (!prefill_) return kEverySequence;
    const int decode_rows = kMostDecodeTokens * spec_.num_heads;
    if (const Route route = machine.choices.route; route != Route::kPlanned) {
      return route == Route::kPrefill ? 0 : route == Route::kMixed ? decode_rows : kEverySequence;
    }
    if (batch.likely_longest_rows <= decode_rows || prefill_would_idle(machine, batch)) return kEverySequence;
    return batch.sequences == 1 ? 0 : decode_rows;
  }

  // The tiles of a chunk with a long history are about equally long, so a last wave takes as long however full it is.
  bool prefill_would_idle(const Machine& machine, const BatchSizes& batch) const {
    // About what it costs to write partials and to combine them.
    constexpr float kOverheadKeys = 640;
    const int rows = prefill_->tiling.rows();
    if (batch.wants_split(as_attention_, rows, machine.sm_count)) return true;
    if (batch.sequences > 1 || batch.likely_longest_keys < 4 * batch.tokens) return false;
    const std::int64_t tiles = kg::ceil_div<std::int64_t>(batch.rows, rows);
    const SplitKvGrid grid = grid_of(split_.tiling, machine, batch, /*takes_all=*/true);
    const float split_waves = static_cast<float>(tiles) / static_cast<float>(grid.blocks) / grid.busy_share(tiles);
    const auto whole_waves = static_cast<float>(kg::ceil_div<std::int64_t>(tiles, machine.sm_count));
    return (whole_waves - split_waves) * static_cast<float>(batch.likely_longest_keys) > kOverheadKeys;
  }

  SplitKvGrid grid_of(const kg::attention::Tiling& tiling, const Machine& machine, const BatchSizes& batch,
                      bool takes_all) const {
    SplitKvGrid grid = SplitKvGrid::wave(machine, tiling.rows(), 1);
    const std::int64_t token_tiles = kg::ceil_div(spec_.num_heads, tiling.rows());
    const std::int64_t tiles = spec_.topk ? batch.tokens * token_tiles : batch.rows / tiling.rows() + batch.sequences;
    grid.fit(tiles, kg::ceil_div<std::int64_t>(spec_.topk ? *spec_.topk : batch.key_capacity, tiling.keys()));
    // Tokens with lists of their own share no keys. Beside a prefill, most queries are of one token.
    const std::int64_t sharing = takes_all && !spec_.topk ? batch.likely_most_tiles(tiling.rows()) : token_tiles;
    grid.group(sharing, sharing);
    return grid;
  }

  const Kernel& split_kernel(Route route, const BatchSizes& batch) const {
    if (!narrow_) return split_;
    const bool fits = batch.likely_longest_rows <= narrow_->tiling.rows();
    return route == Route::kDecode || (route == Route::kPlanned && fits) ? *narrow_ : split_;
  }

  MlaSpec spec_;
  // What the planning that MLA shares with attention reads of a spec.
  AttentionSpec as_attention_{{spec_.dtype, spec_.kv_format, 1, spec_.width(), spec_.kv_lora_rank, spec_.page_size},
                              spec_.num_heads};
  Kernel split_;
  KernelId combine_ = add_kernel([this] {
    return combine_config(spec_).finish({"mla/combine.cuh", "combine", "mla_combine", kCombineThreads,
                                         kCombineBlocksPerSm, 0, "a share of a split tile"});
  });
  std::optional<Kernel> prefill_;  // none with topk, where every token has the same work
  std::optional<Kernel> narrow_;   // split-KV, for queries of 16 rows at most
};

}  // namespace

ImplementationPtr mla_with(const MlaSpec& spec, const Target& target, const MlaLoop& loop) {
  return std::make_unique<Mla>(spec, target, loop);
}

}  // namespace kernelgen
