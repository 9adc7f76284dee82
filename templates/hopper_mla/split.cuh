// MLA on sm_90a for decode, short queries and `indices`: the keys of one query tile may be split over many blocks.
#pragma once

#include "attention/split.cuh"
#include "hopper_mla/roles.cuh"

namespace kg::hopper_mla {

template <class Config>
void split(const Params& params) {
  using Attention = mla::AsAttention<Config>;
  play_roles<Attention>(params, [&](auto visit) {
    attention::for_each_share<Attention>(
        params, [&](const auto& tile, Span keys, auto, auto leave_part) { visit(tile, keys, leave_part); });
  });
}

}  // namespace kg::hopper_mla
