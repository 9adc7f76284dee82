// The batch-invariant kernel for short queries. Where there are few of them, each strand has a block of its own.
#pragma once

#include "attention/audit.cuh"
#include "attention/strands.cuh"

namespace kg::attention {

template <class Config>
void strand_split(const Params& params) {
  if (audit_in_last_blocks<Config>(params)) return;
  const bool spread = params.spread_strands > 1;
  const u32 tiles = ceil_div(params.most_split_rows, Config::kTiling.rows());
  const u32 groups = params.sequence_count * Config::kKvHeads;
  // The first strands go first: they are the longest, and the last may be empty.
  const int strand = blockIdx.x / tiles / groups;
  const u32 group = blockIdx.x / tiles % groups;
  const auto sequence = Sequence<Config>::read(params, group / Config::kKvHeads);
  const auto tile = QueryTile<Config>::at(sequence, group % Config::kKvHeads, blockIdx.x % tiles);
  if (tile.rows.empty() || sequence.row_count() > params.most_split_rows) return;

  WarpResult<Config> result;
  const bool has_values = attend_strands(params, tile, spread ? Span{strand, strand + 1} : Span{0, kStrands}, result);
  if (spread) {
    write_part(params.parts, strand_part_row(params, group, strand) + tile.rows.begin, tile, result, has_values);
  } else {
    write_final_rows(params, tile, result);
  }
}

}  // namespace kg::attention
