// Divides the work of the short sequences evenly among a fixed number of blocks, from the lengths on the device.
//
// The work is one line of steps: sequence after sequence, and within each its query tiles for every KV head. A query
// tile costs one step for starting and finishing, then one for each key tile. Every block takes an equal run of the
// line, so a grid captured in a graph stays balanced for any lengths.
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
  auto share(const QueryTile<Config>& tile, Span steps) const {
    const Span tiles{larger(steps.begin - 1, 0), larger(steps.end - 1, 0)};
    const Span seen = sequence.keys_in_band(tile.rows);
    if constexpr (Config::kTiling.lists_tiles) {
      return KeyShare{seen.within(keys), ScatteredTiles<kKeys>(keys.begin, steps_per_tile - 1, tiles)};
    } else {
      const Span own = seen.within({keys.begin + tiles.begin * kKeys, keys.begin + tiles.end * kKeys});
      return KeyShare{own, ConsecutiveTiles<kKeys>(own)};
    }
  }

  i64 steps() const { return i64{query_tiles} * Config::kKvHeads * steps_per_tile; }
};

// The piece of one query tile that falls to this block.
template <class Config, class Share>
struct Segment {
  QueryTile<Config> tile;
  Share share;
  int first_block;  // of those that share the tile
  int part_count;
};

// Every warp works the schedule out for itself, which costs less than a barrier would.
template <class Config>
class SplitSchedule {
  using Work = SequenceWork<Config>;

 public:
  explicit SplitSchedule(const Params& params) : params_(params) {
    i64 own_steps = 0;
#pragma unroll 1
    for (int index = lane_index(); index < params.sequence_count; index += kWarpSize) own_steps += steps_of(index);
    const i64 total = sum_across<kWarpSize>(own_steps);
    block_steps_ = larger<u64>(ceil_div<u64>(total, gridDim.x), kMinBlockSteps);
    position_ = blockIdx.x * block_steps_;
    end_ = smaller(position_ + block_steps_, total);
  }

  bool has_work() const { return position_ < end_; }

  auto next() {
    find_sequence();
    const Work work = Work::read(params_, sequence_);
    const int tile_number = static_cast<u64>(position_ - sequence_start_) / work.steps_per_tile;
    const i64 tile_start = sequence_start_ + i64{tile_number} * work.steps_per_tile;
    const i64 tile_end = tile_start + work.steps_per_tile;
    const auto tile =
        QueryTile<Config>::at(work.sequence, tile_number / work.query_tiles, tile_number % work.query_tiles);
    const int first_step = position_ - tile_start;
    position_ = smaller(tile_end, end_);
    auto share = work.share(tile, {first_step, static_cast<int>(position_ - tile_start)});
    const int first_block = static_cast<u64>(tile_start) / block_steps_;
    const int last_block = static_cast<u64>(tile_end - 1) / block_steps_;
    return Segment<Config, decltype(share)>{tile, share, first_block, last_block - first_block + 1};
  }

 private:
  i64 steps_of(int index) const { return Work::read(params_, index).steps(); }

  // Moves on, 32 sequences at a time, to the one that holds the current position.
  void find_sequence() {
    int passed = kWarpSize;
    while (passed == kWarpSize && sequence_ < params_.sequence_count) {
      const int index = sequence_ + lane_index();
      const i64 end = sequence_start_ + running_sum(index < params_.sequence_count ? steps_of(index) : 0);
      passed = count_lanes(end <= position_);
      if (passed > 0) sequence_start_ = from_lane(end, passed - 1);
      sequence_ += passed;
    }
    // Only metadata that changes under a running kernel could lead past the end.
    sequence_ = smaller(sequence_, params_.sequence_count - 1);
  }

  const Params& params_;
  i64 block_steps_;
  i64 position_;
  i64 end_;
  int sequence_ = 0;
  i64 sequence_start_ = 0;
};

}  // namespace kg::attention
