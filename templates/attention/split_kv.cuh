// Split-KV, as in Flash-Decoding (Dao et al., 2023): the Stream-K scheduler divides a query tile's keys among blocks,
// and their partials are merged afterwards.
#pragma once

#include "attention/combine.cuh"
#include "attention/epilogue.cuh"
#include "attention/key_warps.cuh"
#include "attention/scheduler.cuh"
#include "common/arrival_counter.cuh"
#include "common/stream_k.cuh"
#include "sm90/dependent_launch.cuh"

namespace kg::attention {

// The work of a sequence, as Stream-K divides it: its query tiles, one KV head after another.
template <class Config>
struct SequenceWork {
  static constexpr int kKeys = Config::kTiling.keys();
  static constexpr bool kTokensFillTiles = Config::kListedKeys != 0 || Config::kGroupSize % Config::kTiling.rows() == 0;
  static constexpr int kTileFactor = Config::kKvHeads * (kTokensFillTiles ? QueryTile<Config>::kTokenTiles : 1);
  // Up to 4, which divides the SMs of most GPUs too.
  static constexpr int kTileMultiple = smaller(kTileFactor & -kTileFactor, 4);

  Sequence<Config> sequence;
  int query_tiles;  // 0 if another kernel has this sequence
  Span keys;        // that its queries may see, from the start of a tile
  int key_tiles;

  static SequenceWork of(const Sequence<Config>& sequence, bool ours, Span keys) {
    keys.begin = ConsecutiveTiles<kKeys>(keys).first_key();
    return {sequence, ours ? QueryTile<Config>::count_in(sequence) : 0, keys, ceil_div(larger(keys.size(), 0), kKeys)};
  }

  // For the kernels that take the short queries.
  static SequenceWork read(const Params& params, int index) {
    const auto sequence = Sequence<Config>::read(params, index);
    const bool ours = sequence.row_count() <= params.most_split_rows;
    Span keys = sequence.keys_in_band();
    if constexpr (Config::kTiling.lists_tiles) {
      const Span rows{0, ours ? sequence.row_count() : 0};
      keys = Expressions<Config>(params, sequence).trimmed(rows, {0, Config::kKvHeads * Config::kGroupSize}, keys);
    }
    return of(sequence, ours, keys);
  }

  // With lists all tiles are equally long, so shares of whole tiles leave no partials. That is worth a few more steps.
  static u64 rounded_share(u64 share)
    requires(Config::kListedKeys != 0)
  {
    constexpr u32 kTileSteps = 1 + ceil_div(Config::kListedKeys, kKeys);
    constexpr u32 kPartialsSteps = 3 * Config::kTiling.rows() / 32;
    const u64 whole = quotient(share + kTileSteps - 1, kTileSteps) * kTileSteps;
    return whole - share <= kPartialsSteps ? whole : share;
  }

  int tile_count() const { return query_tiles * Config::kKvHeads; }
  QueryTile<Config> tile_at(u32 number) const {
    return QueryTile<Config>::at(sequence, number / query_tiles, number % query_tiles);
  }

  Span keys_of(const QueryTile<Config>& tile, Span tiles) const {
    return sequence.keys_in_band(tile.rows).within({keys.begin + tiles.begin * kKeys, keys.begin + tiles.end * kKeys});
  }
};

template <class Config, class Work>
PartialRecord record_of(const Params& params, const QueryTile<Config>& tile, const Split<Work>& split,
                        u32 group_blocks) {
  constexpr int kRows = Config::kTiling.rows();
  const int first_group = blockIdx.x / group_blocks - split.index;
  const int first_partial = (first_group * kPartialsPerBlock + 1) * group_blocks + blockIdx.x % group_blocks;
  return {{split.count, params.split_kv.first_row + first_partial * kRows, static_cast<int>(group_blocks) * kRows,
           split.index},
          {tile.sequence.first_token, tile.kv_head, tile.rows}};
}

inline u64 record_address(const Params& params, u32 block, int which) {
  return params.partials.address +
         (params.split_kv.first_record + block * kPartialsPerBlock + which) * sizeof(PartialRecord);
}

// One thread of each block calls these two.
inline void clear_records(const Params& params) {
  for (int which = 0; which < kPartialsPerBlock; ++which) {
    store_global_as(record_address(params, blockIdx.x, which), PartialRecord{});
  }
}

inline void write_record(const Params& params, const PartialRecord& record) {
  store_global_as(record_address(params, blockIdx.x, record.partials.own == 0 ? 1 : 0), record);
}

// A block's walk over its splits. Every warp makes the same one.
template <class Config>
class Splits {
  static constexpr int kKeys = Config::kTiling.keys();
  static constexpr bool kListsTiles = Config::kTiling.lists_tiles;

 public:
  Splits(const Params& params, u32 group_blocks)
      : params_(params), scheduler_(params, params.split_kv.blocks, group_blocks, kMinBlockSteps) {
    if (writes_records()) clear_records(params);
  }

  // Moves to the next split, if there is one.
  bool next() {
#pragma unroll 1
    do {
      if (!scheduler_.has_more()) return false;
      split_ = scheduler_.next();
    } while (split_.tile >= split_.work.tile_count());
    tile_ = split_.work.tile_at(split_.tile);
    record_ = record_of(params_, tile_, split_, scheduler_.group_blocks());
    if (is_partial() && writes_records()) write_record(params_, record_);
    return true;
  }

  const QueryTile<Config>& tile() const { return tile_; }

  // The split has those of keys() that lie in key_tiles().
  Span keys() const {
    const SequenceWork<Config>& work = split_.work;
    return work.keys_of(tile_, kListsTiles ? Span{0, work.key_tiles} : split_.key_tiles);
  }
  auto key_tiles() const {
    const SequenceWork<Config>& work = split_.work;
    if constexpr (kListsTiles) {
      return ScatteredTiles<kKeys>(work.keys.begin, work.key_tiles, split_.key_tiles);
    } else {
      return ConsecutiveTiles<kKeys>(keys());
    }
  }

  bool is_last() const { return !scheduler_.has_more(); }
  bool is_partial() const { return split_.count > 1; }
  int partial_row() const { return record_.partials.row_of(split_.index); }

  // Stores the result and returns true, unless this block had all the tile's keys.
  bool store_partial(WarpResult<Config>& result) const {
    if (!scheduler_.has_more()) let_next_kernel_start();
    if (is_partial()) write_partial(params_.partials, record_.partials.row_of(split_.index), tile_, result);
    return is_partial();
  }

  // The epilogue, by the whole block.
  void write(WarpResult<Config>& result) const {
    if constexpr (Config::kTiling.key_warps > 1) {
      write_merged(MergedRow<Config>(tile_, result));
    } else if (!store_partial(result)) {
      write_output(params_, tile_, result);
    }
    __syncthreads();
  }

  // Where no combine kernel follows, the last of a tile's blocks merges its partials. Such blocks form no groups, and
  // count their arrivals in the place of the first one's record.
  ArrivalCounter arrival_counter() const { return {record_address(params_, blockIdx.x - split_.index, 0), combines()}; }
  void combine_if_last(const ArrivalCounter& counter) const {
    if (!combines() || !counter.arrive(split_.count)) return;
    merge_partials<Config, Config::kTiling.warps()>(params_, record_, 0, 1);
  }

 private:
  void write_merged(const MergedRow<Config>& merged) const {
    if (!scheduler_.has_more()) let_next_kernel_start();
    if (is_partial()) {
      merged.for_each([&](int row, int column, const PartialVector<Config>& vector) {
        vector.store(params_.partials, record_.partials.row_of(split_.index) + row, column);
      });
    } else {
      merged.for_each([&](int row, int column, const PartialVector<Config>& vector) {
        vector.write(params_, tile_.sequence.first_token, tile_.kv_head, tile_.rows.begin + row, column);
      });
    }
  }

  bool combines() const { return is_partial() && params_.last_block_combines != 0; }
  bool writes_records() const { return threadIdx.x == 0 && params_.last_block_combines == 0; }

  const Params& params_;
  StreamK<SequenceWork<Config>, Params> scheduler_;
  Split<SequenceWork<Config>> split_;
  QueryTile<Config> tile_;
  PartialRecord record_;
};

}  // namespace kg::attention
