// The work of a short sequence, as the split kernels share it out: a query tile for each KV head, which costs one step
// for starting and finishing, then one for each key tile.
#pragma once

#include "attention/attend.cuh"

namespace kg::attention {

template <class Tiles>
struct KeyShare {
  Span keys;
  Tiles tiles;

  KeyShare(Span its_keys, Tiles its_tiles) : keys(its_keys), tiles(its_tiles) {}
};

template <class Config>
struct SequenceWork {
  static constexpr int kKeys = Config::kTiling.keys();

  Sequence<Config> sequence;
  int query_tiles;  // 0 if the prefill kernel has this sequence
  Span keys;        // that its queries may see, from the start of a tile
  int steps_per_tile;

  static SequenceWork read(const Params& params, int index) {
    const auto sequence = Sequence<Config>::read(params, index);
    const bool ours = sequence.row_count() <= params.most_split_rows;
    Span keys = sequence.keys_in_band({0, larger(sequence.row_count(), 1)});
    if constexpr (Config::kTiling.lists_tiles) {
      const Span rows{0, ours ? sequence.row_count() : 0};
      keys = Expressions<Config>(params, sequence).trimmed(rows, {0, Config::kKvHeads * Config::kGroupSize}, keys);
    }
    keys.begin = ConsecutiveTiles<kKeys>(keys).first_key();
    return {sequence, ours ? QueryTile<Config>::count_in(sequence) : 0, keys,
            1 + ceil_div(larger(keys.size(), 0), kKeys)};
  }

  // The keys, and the walk of their tiles, for some of a query tile's steps.
  auto keys_for(const QueryTile<Config>& tile, Span steps) const {
    const Span tiles{larger(steps.begin - 1, 0), larger(steps.end - 1, 0)};
    const Span seen = sequence.keys_in_band(tile.rows);
    if constexpr (Config::kTiling.lists_tiles) {
      return KeyShare{seen.within(keys), ScatteredTiles<kKeys>(keys.begin, steps_per_tile - 1, tiles)};
    } else {
      const Span own = seen.within({keys.begin + tiles.begin * kKeys, keys.begin + tiles.end * kKeys});
      return KeyShare{own, ConsecutiveTiles<kKeys>(own)};
    }
  }

  int tile_count() const { return query_tiles * Config::kKvHeads; }
  QueryTile<Config> tile_at(int number) const {
    return QueryTile<Config>::at(sequence, number / query_tiles, number % query_tiles);
  }
};

}  // namespace kg::attention
