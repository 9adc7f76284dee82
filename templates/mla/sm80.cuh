// MLA by mma.sync. A warp multiplies its quarter of the channels, and four warps add their scores in shared memory.
#pragma once

#include "attention/split_kv.cuh"
#include "mla/latent.cuh"
#include "sm80/cp_async.cuh"
#include "sm80/padded_tile.cuh"

namespace kg::mla::sm80 {

using attention::QueryTile;
using attention::WarpPlace;

template <class Config>
constexpr Layout layout_of() {
  return {Config::kTiling, Config::kTokenBytes};
}

// Streams the cache through a cp.async pipeline. Each warp copies a few whole tokens of a tile, and each of its first
// lanes finds one of them. A token's position and its page are read in different iterations, so no load waits for
// another.
template <class Config>
class KvLoader {
  using Element = typename Config::Element;
  using Format = typename Config::Format;
  using Slot = typename TokenFinder<Config>::Slot;
  static constexpr Layout kLayout = layout_of<Config>();
  static constexpr bool kQuantised = formats::kQuantised<Format>;
  static constexpr int kStages = kLayout.tiling.stages;
  static constexpr int kKeys = kLayout.tiling.keys();
  static constexpr int kWarpTokens = kKeys / kLayout.tiling.warps();
  static constexpr int kStageOffset = kLayout.stage_offset();
  static constexpr int kStageBytes = kLayout.stage_bytes();
  static constexpr int kPresenceOffset = kLayout.presence_offset();

 public:
  using Tile = PaddedTile<kLayout.pitch()>;

  // The groups of copies in flight. A quantised stage is free as soon as it is dequantised.
  static constexpr int kAhead = kQuantised ? kStages : kStages - 1;

  // Free until the first wait_for_tile.
  static Tile spare_tile() { return {kQuantised ? dynamic_shared_memory() : stage_address(kStages - 1)}; }

  template <class Tiles>
  KvLoader(const Params& params, const QueryTile<Config>& tile, Span keys, const Tiles& tiles)
      : finder_{params, tile}, end_key_(keys.end) {
    int positions[kAhead + 2];
    Slot slots[kAhead + 1];
#pragma unroll
    for (int ahead = 0; ahead < kAhead + 2; ++ahead) positions[ahead] = own_position(tiles.first_key(ahead));
#pragma unroll
    for (int ahead = 0; ahead < kAhead + 1; ++ahead) slots[ahead] = finder_.look_up(positions[ahead]);
#pragma unroll
    for (int ahead = 0; ahead < kAhead; ++ahead) fetch(tiles.first_key(ahead), slots[ahead], ahead);
    next_slot_ = slots[kAhead];
    next_position_ = positions[kAhead + 1];
  }

  // The first barrier also proves that the tile before is used up.
  template <class Tiles>
  Tile wait_for_tile(const Tiles& tiles) {
    ++step_;
    cp_async_wait<kAhead - 1>();
    __syncthreads();
    if constexpr (kQuantised) {
      dequantise_stage();
      __syncthreads();
    }
    fetch(tiles.first_key(kAhead), next_slot_, step_ + kAhead);
    next_slot_ = finder_.look_up(next_position_);
    next_position_ = own_position(tiles.first_key(kAhead + 2));
    return kQuantised ? spare_tile() : Tile{stage_address(step_)};
  }

  // With `indices`: whether this key of the current tile, which is even, and the next one exist.
  Int2 presence_of(int key) const { return load_shared_ints(presence_address(step_, key)); }

 private:
  static u32 stage_address(u32 step) { return dynamic_shared_memory() + kStageOffset + step % kStages * kStageBytes; }
  static u32 presence_address(u32 step, int key) {
    return dynamic_shared_memory() + kPresenceOffset + (step % (kStages + 1) * kKeys + key) * sizeof(int);
  }

  static int own_key() { return warp_index() * kWarpTokens + lane_index(); }
  static bool has_own_key() { return lane_index() < kWarpTokens; }

  int own_position(int first_key) const {
    const int key = first_key + own_key();
    return !has_own_key() || key >= end_key_ ? -1 : finder_.position_of(key);
  }

  void fetch(int first_key, Slot slot, u32 step) const {
    if (first_key < end_key_) {
      copy_async(stage_address(step), slot);
      if (Config::kListedKeys != 0 && has_own_key()) {
        store_shared(presence_address(step, own_key()), u32{finder_.exists(slot)});
      }
    }
    cp_async_commit();
  }

  // A token that does not exist becomes zeros. The lanes take consecutive bytes across the tokens' ends, so that every
  // copy fills its sectors.
  void copy_async(u32 stage, Slot slot) const {
    constexpr Layout kShared = layout_of<Config>();
    constexpr int kTokenCopies = kShared.token_bytes / Config::kAlignment;
    const u64 own = finder_.address_of(slot);
    const u32 rows = stage + warp_index() * kWarpTokens * kShared.stage_pitch();
    const u32 lane = lane_index();
#pragma unroll
    for (u32 first = 0; first < kWarpTokens * kTokenCopies; first += kWarpSize) {
      // If the lanes span two tokens at most, a comparison does for the division.
      const u32 copy = first % kTokenCopies + lane;
      const u32 later = kTokenCopies >= kWarpSize ? copy >= kTokenCopies : copy / kTokenCopies;
      const u32 token = first / kTokenCopies + later;
      const u32 byte = (copy - later * kTokenCopies) * Config::kAlignment;
      const u64 source = from_lane(own, token);
      const u32 gap = byte >= kShared.stored_rope_offset() ? kShared.rope_offset() - kShared.stored_rope_offset() : 0;
      if (first + kWarpSize <= kWarpTokens * kTokenCopies || token < kWarpTokens) {
        cp_async<Config::kAlignment>(rows + token * kShared.stage_pitch() + byte + gap, source + byte, source != 0);
      }
    }
  }

  void dequantise_stage() const {
    constexpr Layout kShared = layout_of<Config>();
    constexpr int kLatent = kShared.latent_dim();
    constexpr int kScales = formats::bytes_for<Format>(kLatent);
    const Tile tile = spare_tile();
    const u32 stage = stage_address(step_);
    for_each_vec<kLatent>([&](int key, int column) {
      const u32 row = stage + key * kShared.stage_pitch();
      const float scale = Format::load_shared_scale(row + kScales + column / Format::kScaleGroup * Format::kScaleBytes);
      const auto packed = Format::load_shared(row + formats::bytes_for<Format>(column));
      store_shared(tile.at(key, column), Format::template dequantise<Element>(packed, scale));
    });
    for_each_vec<kShared.rope_dim()>([&](int key, int column) {
      const Vec16 stored = load_shared_vec(stage + key * kShared.stage_pitch() + kShared.rope_offset() + 2 * column);
      store_shared(tile.at(key, kLatent + column), Format::template dequantise_rope<Element>(stored));
    });
  }

  // Calls visit(key, first column) for this thread's vectors of a tile.
  template <int kColumns, class Visit>
  static void for_each_vec(Visit visit) {
    constexpr u32 kVecs = larger(kColumns / 8, 1);
    for_each_own<kLayout.tiling.threads(), kKeys * kColumns / 8>([&](u32 vec) { visit(vec / kVecs, vec % kVecs * 8); });
  }

  TokenFinder<Config> finder_;
  int end_key_;
  u32 step_ = ~0U;  // the number of the current tile
  Slot next_slot_;
  int next_position_;
};

// A warp's quarter of its rows' queries, in registers.
template <class Config>
class QuerySlice {
  using Place = WarpPlace<Config>;
  using Tile = typename KvLoader<Config>::Tile;
  static constexpr int kAllFragments = Config::kHeadDim / 16;
  static constexpr int kFragments = ceil_div(kAllFragments, kColumnWarps);

 public:
  static void stage_async(const Params& params, const QueryTile<Config>& tile, Tile staged) {
    constexpr u32 kRowVecs = Config::kHeadDim / kVecColumns;
#pragma unroll 1
    for (u32 vec = thread_index(); vec < Config::kTiling.rows() * kRowVecs; vec += Config::kTiling.threads()) {
      const int row = vec / kRowVecs;
      const int column = vec % kRowVecs * kVecColumns;
      cp_async_vec(staged.at(row, column), tile.address_in(params.q, row) + 2 * column, tile.has_row(row));
    }
    cp_async_commit();
  }

  explicit QuerySlice(Tile staged) {
    const Tile rows = staged.from_row(Place::first_row());
    for_each_fragment([&](int fragment, int column) { rows.load_left(fragments_[fragment], column); });
  }

  template <class Scores>
  void multiply(Scores& scores, Tile keys) const {
    for_each_fragment([&](int fragment, int column) {
#pragma unroll
      for (int sixteen = 0; sixteen < Scores::kColumns / 16; ++sixteen) {
        Fragment right;
        keys.from_row(16 * sixteen).load_right_transposed(right, column);
        mma_16x16<typename Config::Element>(scores, 0, sixteen, fragments_[fragment], right);
      }
    });
  }

 private:
  template <class Visit>
  static void for_each_fragment(Visit visit) {
    const int first = warp_uniform(Place::value_index()) * kFragments;
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      if (kAllFragments % kColumnWarps == 0 || first + fragment < kAllFragments)
        visit(fragment, 16 * (first + fragment));
    }
  }

  Fragment fragments_[kFragments] = {};
};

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

template <class Output, class Element, int kKeys, class Tile>
void accumulate_values(Output& output, const LeftOperand<Element, 16, kKeys>& weights, Tile values, int first_column) {
#pragma unroll
  for (int depth = 0; depth < kKeys / 16; ++depth) {
#pragma unroll
    for (int column = 0; column < Output::kColumns / 16; ++column) {
      Fragment right;
      values.from_row(16 * depth).load_right(right, first_column + 16 * column);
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

  QuerySlice<Config>::stage_async(params, tile, KvLoader<Config>::spare_tile());
  KvLoader<Config> loader(params, tile, keys, tiles);
  cp_async_wait<KvLoader<Config>::kAhead>();
  __syncthreads();
  const QuerySlice<Config> queries(KvLoader<Config>::spare_tile());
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
      queries.multiply(partial, tokens);
      ScoreExchange<Config, Scores>::publish(partial);
    }
    __syncthreads();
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
    accumulate_values(result.output, rounded_to<typename Config::Element>(scores), tokens, Place::first_column());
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
