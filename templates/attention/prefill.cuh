// The kernel for long queries: each block takes one query tile through all the keys that it sees.
#pragma once

#include "attention/strands.cuh"

namespace kg::attention {

// Numbers the tiles of all sequences with no prefix sum, at the price of one idle tile a sequence at most.
template <class Config>
int first_tile_number(const Params& params, int sequence) {
  const int first_row = read_offset(params.cu_seqlens_q, sequence, params.token_count) * Config::kGroupSize;
  return first_row / Config::kTiling.rows() + sequence;
}

// Blocks start in the order of their numbers. The last tiles see the most keys, so they go first, and the light ones
// fill the gaps at the end. KV heads take turns in sections whose keys and values stay in L2 together.
template <class Config>
QueryTile<Config> heavy_tiles_first(const Sequence<Config>& sequence, u32 number) {
  constexpr u32 kKeysInL2 = (16 << 20) / (2 * (Config::kHeadDim + Config::kValueDim));
  const u32 tiles = QueryTile<Config>::count_in(sequence);
  const u32 section_heads = clamped<u32>(kKeysInL2 / larger(sequence.kv_len, 1), 1, Config::kKvHeads);
  const u32 first_head = number / (tiles * section_heads) * section_heads;
  const u32 heads = smaller<u32>(section_heads, Config::kKvHeads - first_head);
  const u32 within_section = number - first_head * tiles;
  return QueryTile<Config>::at(sequence, first_head + within_section % heads, tiles - 1 - within_section / heads);
}

// Calls main_loop(query tile, result) if this block has a tile.
template <class Config, class MainLoop>
void prefill_around(const Params& params, MainLoop main_loop) {
  const int block = static_cast<int>(blockIdx.x);
  const int index = last_index_where(params.sequence_count, [&](int candidate) {
    return first_tile_number<Config>(params, candidate) <= block / Config::kKvHeads;
  });
  const auto sequence = Sequence<Config>::read(params, index);
  const int number = block - first_tile_number<Config>(params, index) * Config::kKvHeads;
  const bool idle = number < 0 || number >= QueryTile<Config>::count_in(sequence) * Config::kKvHeads;
  if (idle || sequence.row_count() <= params.most_split_rows) return;

  const QueryTile<Config> tile = heavy_tiles_first(sequence, number);
  WarpResult<Config> result;
  main_loop(tile, result);
  write_final_rows(params, tile, result);
}

template <class Config>
void prefill(const Params& params) {
  prefill_around<Config>(params, [&](const QueryTile<Config>& tile, WarpResult<Config>& result) {
    if constexpr (Config::kBatchInvariant) {
      attend_strands(params, tile, {0, kStrands}, result);
    } else {
      const Span keys = keys_of(params, tile);
      attend(params, tile, keys, ConsecutiveTiles<Config::kTiling.keys()>(keys), result);
    }
  });
}

}  // namespace kg::attention
