// Attention on mma.sync and cp.async, for every target, after FlashAttention-2 (Dao, 2023). All warps of a block load
// and multiply.
#pragma once

#include "attention/sm80_loader.cuh"
#include "attention/sm80_queries.cuh"
#include "attention/split_kv.cuh"
#include "attention/variant.cuh"
#include "sm80/mma.cuh"

namespace kg::attention::sm80 {

template <class Config, class Tiles>
void main_loop(const Params& params, const QueryTile<Config>& tile, Span keys, Tiles tiles,
               const Variant<Config>& variant, const WarpMask<Config>& mask, WarpResult<Config>& result) {
  using Place = WarpPlace<Config>;
  constexpr Tiling kTiling = Config::kTiling;
  Queries<Config>::load_async(params, tile);
  auto loader = start_loader(params, tile, keys, tiles);
  const Queries<Config> queries;
  const int own_offset = kTiling.key_warps == 1 ? 0 : warp_uniform(Place::first_key());
#pragma unroll 1
  for (; tiles.has_more(); tiles.advance()) {
    const int first_key = tiles.first_key() + own_offset;
    const Span own_keys{first_key, first_key + kTiling.warp_keys};
    // A warp with no rows, or no visible key here, only helps with the copies.
    expression::Truth visible{true, mask.sees_any(own_keys)};
    if constexpr (kTiling.lists_tiles) visible = tiles.visibility();
    Accumulator<kTiling.warp_rows, kTiling.warp_keys> scores;

    // S = Q K^T
    const auto key_tile = loader.wait_for_keys(tiles);
    if (visible.ever) queries.multiply(scores, key_tile, own_offset);
    const auto value_tile = loader.wait_for_values(tiles);
    if (!visible.ever) continue;

    // P = exp(mask(S) - m), where m is the row max; O is rescaled if m has moved
    variant.apply(scores, own_keys.begin);
    mask.apply_built_in(scores, own_keys);
    if constexpr (kTiling.lists_tiles) {
      if (!visible.always) mask.apply_expression(scores, own_keys);
    }
    result.softmax.update(scores, result.output);

    // O += P V
    mma_ab(result.output, rounded_to<Operand<Config>>(scores), value_tile, own_offset, Place::first_column());
  }
}

// Takes in those of `keys` that lie in `tiles`. The whole block calls this. Shared memory is free again when it
// returns.
template <class Config, class Tiles>
void attend(const Params& params, const QueryTile<Config>& tile, Span keys, Tiles tiles, WarpResult<Config>& result) {
  if (keys.empty()) return;
  const Variant<Config> variant(params, tile);
  const WarpMask<Config> mask(params, tile);
  if constexpr (Config::kTiling.lists_tiles) {
#pragma unroll 1
    while (tiles.has_more()) {
      const TileList<Config> list(tile, mask, keys, tiles);
      if (list.has_more()) main_loop(params, tile, keys, list, variant, mask, result);
    }
  } else {
    main_loop(params, tile, keys, tiles, variant, mask, result);
  }
  result.softmax.finish();
  result.output.for_each([](float& value, int, int) { value *= operand_unit<Config>(); });
  __syncthreads();
  // Key warps sort their columns as they merge.
  if constexpr (Config::kTiling.dequantises_fragments && Config::kTiling.key_warps == 1) {
    // The epilogue's share of shared memory has room for this.
    constexpr int kScratchBytes = 8 * Config::kTiling.warp_value_columns() * sizeof(float);
    static_assert(Config::kTiling.warps() * kScratchBytes <= Config::kTiling.shared_bytes());
    sort_columns(result.output, WarpPlace<Config>::rows_in(tile).size(),
                 dynamic_shared_memory() + warp_index() * kScratchBytes);
    __syncthreads();
  }
}

// The kernel for long queries: each block takes one query tile through all the keys that it sees.
template <LoopConfig Config>
void prefill(const Params& params) {
  with_own_tile<Config>(params, [&](const QueryTile<Config>& tile) {
    const Span keys = keys_of(params, tile);
    WarpResult<Config> result;
    attend(params, tile, keys, ConsecutiveTiles<Config::kTiling.keys()>(keys), result);
    write_output(params, tile, result);
  });
}

// The kernel for short queries: the keys of one query tile may be split over many blocks.
template <LoopConfig Config>
void extend(const Params& params) {
#pragma unroll 1
  for (Splits<Config> split(params, params.split_kv.group_blocks); split.next();) {
    WarpResult<Config> result;
    attend(params, split.tile(), split.keys(), split.key_tiles(), result);
    split.write(result);
  }
}

// The same for one query tile of each KV head, so no blocks share keys. It may be its call's only kernel.
template <LoopConfig Config>
void decode(const Params& params) {
  if (audit_in_last_blocks<Config>(params)) return;
#pragma unroll 1
  for (Splits<Config> split(params, /*group_blocks=*/1); split.next();) {
    const ArrivalCounter counter = split.arrival_counter();
    WarpResult<Config> result;
    attend(params, split.tile(), split.keys(), split.key_tiles(), result);
    split.write(result);
    split.combine_if_last(counter);
  }
}

}  // namespace kg::attention::sm80
