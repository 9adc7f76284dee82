// MLA by mma.sync. A warp multiplies its quarter of the channels, and four warps add their scores in shared memory.
#pragma once

#include "attention/split_kv.cuh"
#include "mla/sm80_queries.cuh"

namespace kg::mla::sm80 {

// All four warps add their partial scores in one order, so they agree on every bit of the softmax.
template <class Config, class Scores>
class ScoreExchange {
  using Place = WarpPlace<Config>;
  static constexpr int kVecs = Scores::kColumns / 8;
  static constexpr int kOffset = layout_of<Config>().exchange_offset();

 public:
  static void publish(const Scores& partial) {
    const u32 own = address_of(warp_index());
#pragma unroll
    for (int vec = 0; vec < kVecs; ++vec) {
      const auto& values = partial.fragments[0][vec];
      store_shared(own + vec * kWarpSize * kVecBytes, Float4{values[0], values[1], values[2], values[3]});
    }
  }

  static Scores total() {
    const u32 first = address_of(warp_index() - Place::value_index() * Place::kRowWarps);
    Scores scores;
#pragma unroll
    for (int vec = 0; vec < kVecs; ++vec) {
      Float4 sum = load_shared_float4(first + vec * kWarpSize * kVecBytes);
#pragma unroll
      for (int other = 1; other < kColumnWarps; ++other) {
        const Float4 partial =
            load_shared_float4(first + (other * Place::kRowWarps * kVecs + vec) * kWarpSize * kVecBytes);
        sum = {sum.x + partial.x, sum.y + partial.y, sum.z + partial.z, sum.w + partial.w};
      }
      auto& values = scores.fragments[0][vec];
      values[0] = sum.x, values[1] = sum.y, values[2] = sum.z, values[3] = sum.w;
    }
    return scores;
  }

 private:
  static u32 address_of(int warp) {
    return dynamic_shared_memory() + kOffset + (warp * kVecs * kWarpSize + lane_index()) * kVecBytes;
  }
};

// A bit for each of this thread's columns whose listed key exists.
template <class Scores, class Config>
u32 present_columns(const KvLoader<Config>& loader) {
  const int first = WarpPlace<Config>::first_key() + Scores::column_of(0);
  u32 bits = 0;
#pragma unroll
  for (int column = 0; column < Scores::kThreadColumns; column += 2) {
    const Int2 present = loader.presence_of(first + Scores::column_step(column));
    bits |= (present.x | present.y << 1) << column;
  }
  return bits;
}

template <class Queries, class Output, class Element, int kKeys, class Tile>
void accumulate_values(Output& output, const LeftOperand<Element, 16, kKeys>& weights, Tile values, int first_column) {
#pragma unroll
  for (int depth = 0; depth < kKeys / 16; ++depth) {
#pragma unroll
    for (int column = 0; column < Output::kColumns / 16; ++column) {
      Fragment right;
      values.from_row(16 * depth).load_right(right, first_column + 16 * Queries::place_of(column));
      mma_16x16<Element>(output, 0, column, weights.fragments[0][depth], right);
    }
  }
}

// The whole block calls this. Shared memory is free again when it returns.
template <class Config, class Tiles>
void attend(const Params& params, const QueryTile<Config>& tile, Span keys, Tiles tiles,
            attention::WarpResult<Config>& result) {
  using Place = WarpPlace<Config>;
  using Scores = Accumulator<16, Config::kTiling.warp_keys>;
  constexpr bool kListed = Config::kListedKeys != 0;
  if (keys.empty()) return;

  stage_queries_async(params, tile, KvLoader<Config>::spare_tile());
  KvLoader<Config> loader(params, tile, keys, tiles);
  cp_async_wait<KvLoader<Config>::kAhead>();
  __syncthreads();
  const auto queries = read_queries<Config>(KvLoader<Config>::spare_tile());
  if constexpr (KvLoader<Config>::kWarpsDequantise) __syncthreads();
  const attention::WarpMask<Config> mask(params, tile);
  const int own_offset = warp_uniform(Place::first_key());
#pragma unroll 1
  for (; tiles.has_more(); tiles.advance()) {
    const Span own_keys{tiles.first_key() + own_offset, tiles.first_key() + own_offset + Scores::kColumns};
    const auto tokens = loader.wait_for_tile(tiles).from_row(own_offset);
    const u32 present = kListed ? present_columns<Scores>(loader) : 0;
    const bool busy = mask.sees_any(own_keys) && (!kListed || any_lane(present != 0));
    if (busy) {
      // S = Q K^T, over this warp's channels
      Scores partial{};
      queries.multiply(partial, tokens, loader.stored_token(own_offset));
      ScoreExchange<Config, Scores>::publish(partial);
    }
    loader.synchronise();
    if constexpr (KvLoader<Config>::kWarpsDequantise) loader.refill(tiles);
    if (!busy) continue;
    Scores scores = ScoreExchange<Config, Scores>::total();
    scores.for_each([&](float& score, int, int thread_column) {
      score *= Config::kScale / attention::kScoreUnit<Config>;
      if (kListed && (present >> thread_column & 1) == 0) score = minus_infinity();
    });
    if constexpr (!kListed) mask.apply_built_in(scores, own_keys);
    // P = exp(S - row max)
    result.softmax.update(scores, result.output);
    // O += P V, for this warp's columns
    accumulate_values<decltype(queries)>(result.output, rounded_to<typename Config::Element>(scores), tokens,
                                         Place::first_column());
  }
  result.softmax.finish();
  __syncthreads();
}

// For long queries: each block takes one query tile through all the keys that it sees.
template <LoopConfig Config>
void prefill(const Params& params) {
  attention::with_own_tile<AsAttention<Config>>(params, [&](const auto& tile) {
    const Span keys = tile.sequence.keys_in_band(tile.rows);
    attention::WarpResult<AsAttention<Config>> result;
    sm80::attend(params, tile, keys, attention::ConsecutiveTiles<Config::kTiling.keys()>(keys), result);
    attention::write_output(params, tile, result);
  });
}

// Split-KV, for decode, short queries and `indices`.
template <LoopConfig Config>
void split_kv(const Params& params) {
#pragma unroll 1
  for (attention::Splits<AsAttention<Config>> split(params, params.split_kv.group_blocks); split.next();) {
    attention::WarpResult<AsAttention<Config>> result;
    sm80::attend(params, split.tile(), split.keys(), split.key_tiles(), result);
    split.write(result);
  }
}

}  // namespace kg::mla::sm80
