// The key tiles that a mask expression leaves to a block. They are listed in shared memory, so that the pipeline can
// fetch ahead across hidden ones and the main loop pays one load for each.
#pragma once

#include "attention/warp_mask.cuh"

namespace kg::attention {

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
      append(first_key, mask.judge(rows, wanted.within({own_key, own_key + Config::kTiling.warp_keys})));
    }
  }

  bool has_more() const { return position_ < count_; }
  int first_key(int ahead = 0) const {
    return position_ + ahead < count_ ? load_shared_ints(entry(position_ + ahead)).x : end_key_;
  }
  void advance() { ++position_; }

  // Of the mask, over this warp's part of the current tile.
  expression::Truth verdict() const {
    const int bits = warp_uniform(load_shared_ints(entry(position_)).y >> 2 * warp_index());
    return {(bits & 2) != 0, (bits & 1) != 0};
  }

 private:
  static u32 ballots(int warp) {
    return dynamic_shared_memory() + Config::kTiling.tile_list_offset() + warp * sizeof(Int2);
  }
  // A tile's first key, and two bits for each warp.
  static u32 entry(int position) { return ballots(0) + kBallotBytes + position * sizeof(Int2); }

  // Each lane has one candidate, and each warp its own verdict on it.
  void append(int first_key, expression::Truth verdict) {
    const Int2 own{static_cast<int>(lanes_where(verdict.ever)), static_cast<int>(lanes_where(verdict.always))};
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
