// Attention for long queries on sm_90a, after FlashAttention-3 (Shah et al., 2024). It is a persistent kernel with warp
// specialisation: producer warps schedule, load and dequantise (sm90_scheduler.cuh, sm90_loader.cuh,
// sm90_dequantiser.cuh), and consumer warpgroups multiply with wgmma, in ping-pong.
#pragma once

#include "attention/sm90_dequantiser.cuh"
#include "attention/sm90_loader.cuh"
#include "attention/sm90_scheduler.cuh"
#include "attention/variant.cuh"
#include "sm90/wgmma.cuh"

namespace kg::attention::sm90 {

// A warpgroup that takes 64 rows of each query tile.
template <class Config>
class Consumer {
  using Element = typename Config::Element;
  using Scores = Accumulator<16, Config::kTiling.keys()>;
  using Result = WarpResult<Config, Config::kLayout.value_columns()>;
  using Output = typename Result::Output;
  using Softmax = OnlineSoftmax<Config, Output::kThreadRows>;
  static constexpr int kGroups = Config::kLayout.consumer_groups();
  static constexpr int kDepth = Config::kTiling.key_columns();
  static constexpr int kHeldColumns = Config::kLayout.held_query_columns;
  static constexpr bool kStagesOutputs = Config::kLayout.stages_outputs();
  using Queries = LeftRows<Element, typename SharedStorage<Config>::Queries::Tile, kHeldColumns>;

 public:
  Consumer(const Params& params, int group) : params_(params), group_(group) {}

  void run() {
    ping_pong_.begin();
#pragma unroll 1
    while (work_.next()) {
      const Variant<Config> variant(params_, work_.tile());
      Result result;
      queries_.wait_full();
      if (work_.has_keys()) {
        attend(variant, result.softmax, result.output);
      } else if (!kStagesOutputs) {
        queries_.release();
      }
      result.softmax.finish();
      write(result);
      // Unless the lanes meet again after their stores, ptxas gives up the uniform registers for the whole loop.
      kStagesOutputs ? queries_.release() : __syncwarp();
    }
    ping_pong_.end();
  }

 private:
  // The softmax of one key tile overlaps the product with the values of the tile before.
  void attend(const Variant<Config>& variant, Softmax& softmax, Output& output) {
    const WarpMask<Config> mask(params_, work_.tile());
    const Queries queries(queries_.tile(), group_ * kWarpgroupRows);
    if (!kStagesOutputs && kHeldColumns == kDepth) queries_.release();
    // S = Q K^T and P = exp(mask(S) - m), for the first key tile; m is the row max
    Scores first_scores;
    queries.template start_product<kDepth>(first_scores, keys_.wait_for_tile());
    wgmma_wait<0>(first_scores);
    keys_.release();
    apply_variant_and_mask(first_scores, variant, mask);
    work_.advance();
    Rescaling nothing_to_rescale;
    softmax.update(first_scores, nothing_to_rescale);
    auto weights = rounded_to<Weight<Config>>(first_scores);
#pragma unroll 1
    for (bool more = wait_for_more_keys(); more;) {
      // Start S = Q K^T for this key tile, and O += P V for the one before
      Scores scores;
      ping_pong_.wait();
      queries.template start_product<kDepth>(scores, keys_.tile());
      wgmma_ab(output, weights, values_.wait_for_tile());
      ping_pong_.pass();

      // P = exp(mask(S) - m), while the tensor cores still work on O
      wgmma_wait<1>(scores);
      keys_.release();
      apply_variant_and_mask(scores, variant, mask);
      work_.advance();
      Rescaling rescaling;
      softmax.update(scores, rescaling);
      more = once_computed(softmax.rows[0].sum + softmax.rows[1].sum) && wait_for_more_keys();

      // O *= exp(old m - m)
      wgmma_wait<0>(output);
      values_.release();
      rescaling.apply_to(output);
      weights = rounded_to<Weight<Config>>(scores);
    }
    if (!kStagesOutputs && kHeldColumns != kDepth) queries_.release();
    // O += P V, for the last key tile
    wgmma_ab(output, weights, values_.wait_for_tile());
    wgmma_wait<0>(output);
    values_.release();
  }

  void write(Result& result) const {
    const bool is_partial = warp_uniform(work_.partial_row()) != kWholeTile;
    if constexpr (Config::kBatchInvariant) {
      if (any_lane(work_.follows_split())) join_total(params_.partials, work_.tile(), result);
    }
    if (is_partial) return write_partial(params_.partials, work_.partial_row(), work_.tile(), result);
    const QueryTile<Config>& tile = work_.tile();
    if constexpr (kStagesOutputs) {
      // All four warps must be done with the tile of the queries.
      NamedBarrier<kWarpgroupThreads>{1 + kGroups + group_}.sync();
      write_output_by_warp<Config::kValueDim>(params_, tile, queries_.tile().address, result.softmax, result.output);
    } else {
      normalise_by_warp(params_, tile, result.softmax, result.output);
#pragma unroll
      for (int thread_row = 0; thread_row < Output::kThreadRows; ++thread_row) {
        const int row = WarpPlace<Config>::first_row() + Output::row_of(thread_row);
        store_row_rounded<Element, Config::kValueDim>(tile.has_row(row) ? tile.address_in(params_.out, row) : 0,
                                                      thread_row, result.output);
      }
    }
  }

  bool wait_for_more_keys() {
    if (!work_.has_keys()) return false;
    keys_.wait_full();
    return true;
  }

  void apply_variant_and_mask(Scores& scores, const Variant<Config>& variant, const WarpMask<Config>& mask) const {
    const Span keys = work_.keys();
    variant.apply(scores, keys.begin);
    mask.apply_built_in(scores, keys);
    if constexpr (Config::kTiling.lists_tiles) {
      if (work_.needs_mask()) mask.apply_expression(scores, keys);
    }
  }

  const Params& params_;
  int group_;
  PingPong<Config::kLayout.ping_pong ? kGroups : 1> ping_pong_{group_};
  WorkTileReader<Config> work_;
  typename SharedStorage<Config>::Queries queries_ = SharedStorage<Config>::queries();
  typename SharedStorage<Config>::Keys keys_ = SharedStorage<Config>::keys();
  typename SharedStorage<Config>::Values values_ = SharedStorage<Config>::values();
};

template <class Config>
void produce(const Params& params, int warp) {
  if (warp < 2) {
    load_cache<Config>(params, /*is_keys=*/warp == 0);
  } else if (warp == 2) {
    load_queries<Config>(params);
  } else if (warp == 3) {
    SchedulerWarp<Config>(params).run();
  } else if constexpr (Config::kTiling.quantised()) {
    dequantise_cache<Config>();
  }
}

template <LoopConfig Config>
void prefill(const Params& params) {
  constexpr Layout kLayout = Config::kLayout;
  SharedStorage<Config>::init();
  const int group = warpgroup_index();
  if (group < kLayout.consumer_groups()) {
    grow_registers<kLayout.consumer_registers()>();
    // Blocks of the audit's own would wait for an SM, whereas these warps are idle until their first tiles arrive.
    if (Auditor::has_this_block(params.audit)) {
      audit<Config>(params, Auditor::in_last_blocks(params.audit, kLayout.tiling.row_warps));
    }
    Consumer<Config>(params, group).run();
  } else {
    shrink_registers<kLayout.producer_registers>();
    produce<Config>(params, warp_uniform(warp_index()) - kLayout.tiling.row_warps);
  }
}

}  // namespace kg::attention::sm90
