// Attention for long queries on sm_90a. A block stays on its SM for many query tiles, and each warp has one role.
#pragma once

#include "attention/audit.cuh"
#include "hopper/consumer.cuh"
#include "hopper/loaders.cuh"
#include "hopper/scheduler.cuh"

namespace kg::hopper {

// Where keys and values are equally wide, both teams run one copy of the code.
template <class Config>
void load_cache(const Params& params, bool is_keys, int member) {
  using Rings = Shared<Config>;
  using KeyLoader = CacheLoader<Config, typename Rings::Keys, Config::kHeadDim>;
  using ValueLoader = CacheLoader<Config, typename Rings::Values, Config::kValueDim>;
  const PagedTensor tensor = is_keys ? PagedTensor{params.k} : PagedTensor{params.v};
  const TensorMap& map = is_keys ? params.key_map : params.value_map;
  const Orders<Config> orders(/*holds=*/is_keys);
  if constexpr (Config::kHeadDim == Config::kValueDim) {
    KeyLoader(params, tensor, map, is_keys ? Rings::keys() : Rings::values(), member).run(orders);
  } else if (is_keys) {
    KeyLoader(params, tensor, map, Rings::keys(), member).run(orders);
  } else {
    ValueLoader(params, tensor, map, Rings::values(), member).run(orders);
  }
}

template <class Config>
void produce(const Params& params, int warp) {
  constexpr int kTeamWarps = Shared<Config>::kTeamWarps;
  if (warp < 2 * kTeamWarps) {
    load_cache<Config>(params, warp < kTeamWarps, warp % kTeamWarps);
  } else if (warp == 2 * kTeamWarps) {
    load_queries<Config>(params);
  } else if (warp == 2 * kTeamWarps + 1) {
    Scheduler<Config>(params).run();
  }
}

template <class Config>
void prefill(const Params& params) {
  constexpr Layout kLayout = Config::kLayout;
  Shared<Config>::init();
  const int group = warpgroup_index();
  if (group < kLayout.consumer_groups()) {
    grow_registers<kLayout.consumer_registers()>();
    // Blocks of the audit's own would wait for an SM, whereas these warps are idle until their first tiles arrive.
    if (Auditor::has_this_block(params.audit)) {
      attention::audit<Config>(params, Auditor::in_last_blocks(params.audit, kLayout.tiling.row_warps));
    }
    Consumer<Config>(params, group).run();
  } else {
    shrink_registers<kLayout.producer_registers>();
    produce<Config>(params, warp_uniform(warp_index()) - kLayout.tiling.row_warps);
  }
}

}  // namespace kg::hopper
