// The orders in which a block can walk key tiles of kKeys keys, which always start at multiples of that size.
// first_key(n) looks n tiles ahead. Once a walk is over, it gives a key that is not wanted.
#pragma once

#include "attention/params.cuh"

namespace kg::attention {

template <int kKeys>
class ConsecutiveTiles {
 public:
  explicit ConsecutiveTiles(Span keys) : key_(static_cast<u32>(keys.begin) / kKeys * kKeys), end_key_(keys.end) {}

  bool has_more() const { return key_ < end_key_; }
  int first_key(int ahead = 0) const { return key_ + ahead * kKeys; }
  void advance(int count = 1) { key_ += count * kKeys; }

 private:
  int key_;
  int end_key_;
};

// The tiles of one strand. Which strand a key belongs to depends on its position alone.
template <int kKeys>
class StrandTiles {
  static constexpr int kRunTiles = run_tiles(kKeys);

 public:
  StrandTiles(Span keys, int strand) : strand_(strand), end_key_(keys.end) {
    const int first_tile = static_cast<u32>(keys.begin) / kKeys;
    const int into_run = first_tile % (kStrands * kRunTiles) - strand * kRunTiles;
    number_ = first_tile / (kStrands * kRunTiles) * kRunTiles + clamped(into_run, 0, kRunTiles);
  }

  bool has_more() const { return first_key() < end_key_; }
  int first_key(int ahead = 0) const {
    const u32 number = number_ + ahead;
    return smaller<u32>(((number / kRunTiles * kStrands + strand_) * kRunTiles + number % kRunTiles) * kKeys, end_key_);
  }
  void advance(int count = 1) { number_ += count; }

 private:
  u32 number_;  // among the strand's tiles
  int strand_;
  int end_key_;
};

// A share of `count` tiles, spread evenly over them by reversing the bits of their numbers. Blocks with equal shares
// then have about equal work, wherever a mask's holes lie. The walk has gaps, so it is only for a TileList.
template <int kKeys>
class ScatteredTiles {
 public:
  ScatteredTiles(int first_key, int count, Span share)
      : first_key_(first_key), count_(count), unused_bits_(__clz(larger(count - 1, 1))) {
    const auto stretched = [&](u64 number) { return (number << (32 - unused_bits_)) / larger(count, 1); };
    number_ = stretched(share.begin);
    end_ = stretched(share.end);
  }

  bool has_more() const { return number_ < end_; }
  int first_key(int ahead = 0) const {
    const int tile = number_ + ahead < end_ ? __brev(number_ + ahead) >> unused_bits_ : count_;
    return first_key_ + smaller(tile, count_) * kKeys;
  }
  void advance(int count = 1) { number_ += count; }

 private:
  int first_key_;
  int count_;
  int unused_bits_;
  int number_;
  int end_;
};

}  // namespace kg::attention
