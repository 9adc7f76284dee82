// Batch invariance. A row's keys are dealt to kStrands strands by position. Each strand is summed from nothing, and the
// strands are then joined in order. A block may do them all or only one, and the arithmetic is the same to the bit.
#pragma once

#include "attention/results.cuh"

namespace kg::attention {

// The running total waits in the workspace, since registers have no room for a second result.
template <class Config>
void join_total(const Parts& parts, i64 first_part_row, const QueryTile<Config>& tile, WarpResult<Config>& result) {
  for_each_part_row(parts, first_part_row, tile, result, [&](int slot, u64 statistics, auto for_each_pair) {
    RowStatistics<Config> total = RowStatistics<Config>::read(statistics);
    const auto factors = total.merge(result.softmax.rows[slot]);
    result.softmax.rows[slot] = total;
    for_each_pair([&](u64 address, float& first, float& second) {
      const Float2 earlier = load_global<Float2>(address);
      first = factors.mix(earlier.x, first);
      second = factors.mix(earlier.y, second);
    });
  });
  // Other threads read the statistics that one of them writes next.
  __syncthreads();
}

// Returns whether the strands had any tile. A strand that a row sees nothing of changes none of its bits.
template <class Config>
bool attend_strands(const Params& params, const QueryTile<Config>& tile, Span strands, WarpResult<Config>& result) {
  const Span keys = keys_of(params, tile);
  const auto first_total_row = [&] {
    const Sequence<Config>& sequence = tile.sequence;
    return sequence.first_token * (Config::kKvHeads * Config::kGroupSize) + tile.kv_head * i64{sequence.row_count()} +
           tile.rows.begin;
  };
  bool has_total = false;
#pragma unroll 1
  for (int strand = strands.begin; strand < strands.end && !keys.empty(); ++strand) {
    const StrandTiles<Config::kTiling.keys()> tiles(keys, strand);
    if (!tiles.has_more()) continue;
    if (has_total) write_part(params.parts, first_total_row(), tile, result);
    result = {};
    attend(params, tile, keys, tiles, result);
    if (has_total) join_total(params.parts, first_total_row(), tile, result);
    has_total = true;
  }
  return has_total;
}

}  // namespace kg::attention
