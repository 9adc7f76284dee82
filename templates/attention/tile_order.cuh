// The order in which the query tiles of a sequence are taken up.
#pragma once

#include "attention/batch.cuh"

namespace kg::attention {

// The last tiles see the most keys, so they go first, and the light ones
// fill the gaps at the end. KV heads take turns in sections whose keys and values stay in L2 together.
template <class Config>
QueryTile<Config> heavy_tiles_first(const Sequence<Config>& sequence, u32 number) {
  constexpr u32 kKeysInL2 = keys_in_l2(Config::kHeadDim, Config::kValueDim);
  const u32 tiles = QueryTile<Config>::count_in(sequence);
  const u32 section_heads = clamped<u32>(kKeysInL2 / larger(sequence.kv_len, 1), 1, Config::kKvHeads);
  const u32 first_head = number / (tiles * section_heads) * section_heads;
  const u32 heads = smaller<u32>(section_heads, Config::kKvHeads - first_head);
  const u32 within_section = number - first_head * tiles;
  return QueryTile<Config>::at(sequence, first_head + within_section % heads, tiles - 1 - within_section / heads);
}

}  // namespace kg::attention
