// What the warpgroups of Hopper's MLA pass to each other through shared memory.
#pragma once

#include "mla/latent.cuh"
#include "sm90/pipeline.cuh"

namespace kg::mla::sm90 {

using attention::QueryTile;

// Only two tiles of tokens fit beside the queries, so a stage must be filled again before all of it is free. Its
// columns are divided into parts, each with its own barriers and its own loader warp.
template <class Config>
struct Parts {
  static constexpr int kCount = Config::kValueDim % (4 * kPanelColumns) == 0 ? 4 : 2;
  static constexpr int kEach = kCount / 2;  // in the half of the values that one warpgroup multiplies
  static constexpr int kColumns = Config::kValueDim / kCount;
  static constexpr int kRopeColumns = Config::kHeadDim - Config::kValueDim;
  // The rope columns travel with this one, which has the most time to arrive.
  static constexpr int kWithRope = kEach - 1;

  using Tile = SharedTile<kTileKeys, round_up(Config::kHeadDim, kPanelColumns)>;
  using Part = SharedTile<kTileKeys, kColumns>;
  using Rope = SharedTile<kTileKeys, kPanelColumns>;

  static Part part_of(Tile tile, int part) { return {tile.address + part * Part::kBytes}; }
  static Rope rope_of(Tile tile) { return {tile.address + kCount * Part::kBytes}; }
};

template <class Config>
struct alignas(kVecBytes) WorkTile {
  static constexpr int kWhole = -1;

  QueryTile<Config> tile;  // has no rows when the block's work is over
  Span keys;               // from the start of a tile
  int partial_row;         // where the result goes if it is over some of the keys only, else kWhole
  int is_last;
};

// With `indices`: a bit for each key of a tile that exists. A tile with none takes no stage.
struct alignas(kVecBytes) Presence {
  u64 bits;
};

template <class Config>
struct SharedStorage {
  using Tile = typename Parts<Config>::Tile;
  using Tokens = TilePipeline<Tile, kStages>;
  static_assert(Config::kTiling.rows() == kTileKeys && Config::kTiling.keys() == kTileKeys);

  // The queries arrive with a work tile's first tokens, so only their "empty" barrier is used.
  TilePipeline<Tile, 1> queries{kControl, 0};
  Tokens tokens{kTokenBarriers, Tile::kBytes};
  Pipeline<1> exchange{aligned_shared_memory() + kControl + Pipeline<1>::kBytes};
  Pipeline<4> presence{aligned_shared_memory() + kPresenceBarriers};

  Pipeline<2> work{aligned_shared_memory() + kWorkBarriers};

  u32 work_address() const { return aligned_shared_memory() + kWorkTiles + work.stage() * sizeof(WorkTile<Config>); }
  u32 presence_address() const { return aligned_shared_memory() + kPresenceBits + presence.stage() * sizeof(Presence); }
  static u32 exchange_address() { return aligned_shared_memory() + kExchange; }

  // The whole block calls this.
  void init() const {
    if (thread_index() == 0) {
      queries.init(1, kWarpgroupWarps);
      work.init(1, 2 * kWarpgroupWarps);
      exchange.init(kWarpgroupWarps, kWarpgroupWarps);
      if constexpr (Config::kListedKeys != 0) presence.init(1, kWarpgroupWarps);
#pragma unroll
      for (int part = 0; part < Parts<Config>::kCount; ++part) tokens.sibling(part).init(1, kWarpgroupWarps);
      fence_mbarrier_init();
    }
    __syncthreads();
  }

 private:
  static constexpr int kExchange = Layout{Config::kHeadDim}.exchange_offset();
  static constexpr int kControl = Layout{Config::kHeadDim}.control_offset();
  static constexpr int kTokenBarriers = kControl + 2 * Pipeline<1>::kBytes;
  static constexpr int kPresenceBarriers = kTokenBarriers + Parts<Config>::kCount * Tokens::kBytes;
  static constexpr int kPresenceBits = kPresenceBarriers + Pipeline<4>::kBytes;
  static constexpr int kWorkBarriers = kPresenceBits + 4 * sizeof(Presence);
  static constexpr int kWorkTiles = kWorkBarriers + Pipeline<2>::kBytes;
  static_assert(kWorkTiles + 2 * sizeof(WorkTile<Config>) <= Layout{Config::kHeadDim}.shared_bytes());
};

}  // namespace kg::mla::sm90
