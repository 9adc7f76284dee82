// Which keys a row sees: those that the band, the tree and the mask expression all allow. As in FlexAttention (Dong et
// al., 2024), each tile is classified as empty, partial or full, and only partial tiles are masked score by score. Here
// that is done on the device, by interval arithmetic, so there is no block mask to build.
#pragma once

#include "attention/batch.cuh"
#include "attention/tree.cuh"
#include "common/numbers.cuh"
#include "expression/places.cuh"

namespace kg::attention {

// An unconditional load through a pointer is the one form that the optimiser merges across a thread's scores.
inline u32 InputTensor::bits_at(u32 index) const {
  const u32 bits = reinterpret_cast<const u32*>(address)[index < size ? index : 0];
  return index < size ? bits : 0;
}

// Evaluates a spec's `mask` and `score`, which are the generated functions Config::mask and Config::score.
template <class Config>
class Expressions {
 public:
  Expressions(const Params& params, const Sequence<Config>& sequence) : params_(params), sequence_(sequence) {}

  expression::Point<InputTensor> at(int row, int kv_head, int kv_pos, float score = 0) const {
    return {sequence_.position_of(row),    kv_pos,          sequence_.q_len, sequence_.kv_len,
            head_of<Config>(kv_head, row), sequence_.index, inputs(),        score};
  }

  // Whether the mask holds for all of these scores, and whether it may hold for any. No span is empty.
  expression::Truth mask_over(Span rows, Span heads, Span keys) const {
    using namespace expression;
    return Config::mask(Box<InputTensor>{range_of(sequence_.positions_of(rows)), range_of(keys),
                                         exactly(sequence_.q_len), exactly(sequence_.kv_len), range_of(heads),
                                         exactly(sequence_.index), inputs()});
  }

  // Cuts the whole key tiles that the mask hides off both ends, by bisection.
  Span trimmed(Span rows, Span heads, Span keys) const {
    constexpr int kKeys = Config::kTiling.keys();
    if (Config::kLongMask || rows.empty() || keys.empty()) return keys;
    Span tiles{keys.begin / kKeys, ceil_div(keys.end, kKeys)};
#pragma unroll 1
    for (int at_end = 0; at_end < 2; ++at_end) {
      int hidden = 0;
      // Most masks hide nothing at an end, so the first guess is one tile.
#pragma unroll 1
      for (int most = tiles.size(), guess = 1; hidden < most; guess = (hidden + most + 1) / 2) {
        const Span tested =
            at_end != 0 ? Span{tiles.end - guess, tiles.end - hidden} : Span{tiles.begin + hidden, tiles.begin + guess};
        if (mask_over(rows, heads, keys.within({tested.begin * kKeys, tested.end * kKeys})).ever) {
          most = guess - 1;
        } else {
          hidden = guess;
        }
      }
      tiles = at_end != 0 ? Span{tiles.begin, tiles.end - hidden} : Span{tiles.begin + hidden, tiles.end};
    }
    return keys.within({tiles.begin * kKeys, tiles.end * kKeys});
  }

 private:
  const InputTensor* inputs() const {
    if constexpr (Config::kHasInputs) return static_cast<const ParamsWithInputs&>(params_).inputs;
    return nullptr;
  }

  const Params& params_;
  const Sequence<Config>& sequence_;
};

// All the keys that a tile may see. Trimming them by the mask pays only where there are many tiles to classify.
template <class Config>
Span keys_of(const Params& params, const QueryTile<Config>& tile) {
  const Span keys = tile.sequence.keys_in_band(tile.rows);
  if constexpr (Config::kTiling.lists_tiles) {
    if (keys.size() > 256 * Config::kTiling.keys()) {
      return Expressions<Config>(params, tile.sequence)
          .trimmed(tile.rows, heads_of<Config>(tile.kv_head, tile.rows), keys);
    }
  }
  return keys;
}

// The mask over one warp's rows.
template <class Config>
class WarpMask {
  using Place = WarpPlace<Config>;

 public:
  WarpMask(const Params& params, const QueryTile<Config>& tile) : params_(params), tile_(tile) {
    constexpr Band kBand = Config::kBand;
    const Span rows = Place::rows_in(tile);
    seen_by_any_ = rows.empty() ? Span{0, 0} : tile.sequence.keys_in_band(rows);
    seen_by_all_ = kBand.keys_seen_by_all(tile.sequence.positions_of(rows), tile.sequence.q_len, tile.sequence.kv_len);
  }

  bool sees_any(Span keys) const { return keys.overlaps(seen_by_any_); }

  // What the mask expression makes of the warp's `rows` against these keys, which may differ from lane to lane.
  expression::Truth classify(Span rows, Span keys) const {
    keys = keys.within(seen_by_any_);
    if (keys.empty()) return expression::exactly(false);
    return Expressions<Config>(params_, tile_.sequence).mask_over(rows, heads_of<Config>(tile_.kv_head, rows), keys);
  }

  // These two give hidden keys a score of minus infinity.
  template <class Scores>
  void apply_built_in(Scores& scores, Span keys) const {
    if (seen_by_all_.begin <= keys.begin && keys.end <= seen_by_all_.end) return;
    constexpr Band kBand = Config::kBand;
#pragma unroll
    for (int thread_row = 0; thread_row < Scores::kThreadRows; ++thread_row) {
      const int row = Place::template row_in<Scores>(tile_, thread_row);
      // Counted from this thread's first column, so that each score is compared with a constant.
      const int first = keys.begin + Scores::column_of(0);
      const Span seen = keys_seen_by(row);
      const Span steps{seen.begin - first, seen.end - first};
      const u64 ancestors = kBand.tree ? tree().ancestors_of(row) : 0;
      scores.for_each_in_row(thread_row, [&](float& score, int thread_column) {
        const int step = Scores::column_step(thread_column);
        const bool in_band = step < steps.end && (kBand.window == 0 || step >= steps.begin);
        if (!in_band || (kBand.tree && !tree().allows(ancestors, first + step))) score = minus_infinity();
      });
    }
    // A longer window holds any tree.
    if constexpr (kBand.tree && kBand.window != 0 && kBand.window <= kMostTreeTokens) {
      if (tree().reaches_into(keys)) apply_window_to_tree(scores, keys);
    }
  }

  template <class Scores>
  void apply_expression(Scores& scores, Span keys) const {
    const Expressions<Config> expressions(params_, tile_.sequence);
    scores.template transform<Config::kLongMask>(
        [&](int thread_row) { return Place::template row_in<Scores>(tile_, thread_row); },
        [&](float score, int row, int column) {
          return Config::mask(expressions.at(row, tile_.kv_head, keys.begin + column)) ? score : minus_infinity();
        });
  }

 private:
  Tree<Config> tree() const { return {params_, tile_.sequence}; }

  // In a tree, the window cuts only older keys off these.
  Span keys_seen_by(int row) const {
    constexpr Band kBand = Config::kBand;
    const Sequence<Config>& sequence = tile_.sequence;
    const int q_pos = sequence.position_of(row);
    if constexpr (!kBand.tree) return kBand.keys_between(q_pos, q_pos, sequence.kv_len);
    Span seen = kBand.keys_seen_by_any({q_pos, q_pos + 1}, sequence.q_len, sequence.kv_len);
    if constexpr (kBand.window != 0) {
      const int at_depth = tree().position_by_depth(row);
      const int first = kBand.keys_between(at_depth, at_depth, sequence.kv_len).begin;
      seen.begin = larger(seen.begin, smaller(first, sequence.position_of(0)));
    }
    return seen;
  }

  template <class Scores>
  void apply_window_to_tree(Scores& scores, Span keys) const {
    int distances[Scores::kThreadRows];
#pragma unroll
    for (int thread_row = 0; thread_row < Scores::kThreadRows; ++thread_row) {
      const int row = Place::template row_in<Scores>(tile_, thread_row);
      distances[thread_row] = tree().position_by_depth(row) - keys.begin - Scores::column_of(0);
    }
    tree().template for_each_key<Scores>(keys.begin, [&](int thread_column, int step) {
#pragma unroll
      for (int thread_row = 0; thread_row < Scores::kThreadRows; ++thread_row) {
        const int distance = distances[thread_row] - step;
        if (larger(distance, -distance) >= Config::kBand.window)
          scores.at(thread_row, thread_column) = minus_infinity();
      }
    });
  }

  const Params& params_;
  const QueryTile<Config>& tile_;
  Span seen_by_any_;
  Span seen_by_all_;
};

// The key tiles that a mask expression leaves to a block. They are listed in shared memory, so that the loader can
// fetch ahead across empty ones and the main loop pays one load for each.
template <class Config>
class TileList {
  using Place = WarpPlace<Config>;
  static constexpr int kWarps = Config::kTiling.warps();
  static constexpr int kBallotBytes = 8 * sizeof(Int2);
  static constexpr int kCapacity = (kTileListBytes - kBallotBytes) / sizeof(Int2);
  static_assert(kWarps * sizeof(Int2) <= kBallotBytes);

 public:
  // Takes tiles off `candidates` until they run out or the list may overflow. The whole block calls this.
  template <class Tiles>
  TileList(const QueryTile<Config>& tile, const WarpMask<Config>& mask, Span wanted, Tiles& candidates)
      : end_key_(wanted.end) {
    const Span rows = Place::rows_in(tile);
#pragma unroll 1
    for (; candidates.has_more() && count_ + kWarpSize <= kCapacity; candidates.advance(kWarpSize)) {
      const int first_key = candidates.first_key(lane_index());
      const int own_key = first_key + Place::first_key();
      append(first_key, mask.classify(rows, wanted.within({own_key, own_key + Config::kTiling.warp_keys})));
    }
  }

  bool has_more() const { return position_ < count_; }
  int first_key(int ahead = 0) const {
    return position_ + ahead < count_ ? load_shared_ints(entry(position_ + ahead)).x : end_key_;
  }
  void advance() { ++position_; }

  // Of the mask, over this warp's part of the current tile.
  expression::Truth visibility() const {
    const int bits = warp_uniform(load_shared_ints(entry(position_)).y >> 2 * warp_index());
    return {(bits & 2) != 0, (bits & 1) != 0};
  }

 private:
  static u32 ballots(int warp) {
    return dynamic_shared_memory() + Config::kTiling.tile_list_offset() + warp * sizeof(Int2);
  }
  // A tile's first key, and two bits for each warp.
  static u32 entry(int position) { return ballots(0) + kBallotBytes + position * sizeof(Int2); }

  // Each lane has one candidate, and each warp has classified its own part of it.
  void append(int first_key, expression::Truth visible) {
    const Int2 own{static_cast<int>(lanes_where(visible.ever)), static_cast<int>(lanes_where(visible.always))};
    if (lane_index() == 0) store_shared(ballots(warp_index()), own);
    __syncthreads();
    const int lane = lane_index();
    int bits = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const auto [ever, always] = load_shared_ints(ballots(warp));
      bits |= ((ever >> lane & 1) | (always >> lane & 1) << 1) << 2 * warp;
    }
    const u32 kept = lanes_where(bits != 0);
    if (warp_index() == 0 && bits != 0) {
      store_shared(entry(count_ + __popc(kept & ((1U << lane) - 1))), Int2{first_key, bits});
    }
    count_ += __popc(kept);
    __syncthreads();
  }

  int end_key_;
  int count_ = 0;
  int position_ = 0;
};

}  // namespace kg::attention
