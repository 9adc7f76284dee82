// The kernel for long queries: each block takes one query tile through all the keys that it sees.
#pragma once

#include "attention/audit.cuh"
#include "attention/strands.cuh"
#include "attention/tile_order.cuh"

namespace kg::attention {

// Numbers the tiles of all sequences with no prefix sum, at the price of one idle tile a sequence at most.
template <class Config>
int first_tile_number(const Params& params, int sequence) {
  const int first_row = read_offset(params.cu_seqlens_q, sequence, params.token_count) * Config::kGroupSize;
  return first_row / Config::kTiling.rows() + sequence;
}

// Calls visit(query tile) if this block has one.
template <class Config, class Visit>
void with_own_tile(const Params& params, Visit visit) {
  if (audit_in_last_blocks<Config>(params)) return;
  const int block = static_cast<int>(blockIdx.x);
  const int index = last_index_where(params.sequence_count, [&](int candidate) {
    return first_tile_number<Config>(params, candidate) <= block / Config::kKvHeads;
  });
  const auto sequence = Sequence<Config>::read(params, index);
  const int number = block - first_tile_number<Config>(params, index) * Config::kKvHeads;
  const bool idle = number < 0 || number >= QueryTile<Config>::count_in(sequence) * Config::kKvHeads;
  if (idle || sequence.row_count() <= params.most_split_rows) return;
  visit(heavy_tiles_first(sequence, number));
}

// Calls main_loop(query tile, result) for it.
template <class Config, class MainLoop>
void prefill_around(const Params& params, MainLoop main_loop) {
  with_own_tile<Config>(params, [&](const QueryTile<Config>& tile) {
    WarpResult<Config> result;
    main_loop(tile, result);
    write_final_rows(params, tile, result);
  });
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
