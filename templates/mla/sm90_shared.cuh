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
  static constexpr int kColumns = Config::kValueDim / kCount;
  static constexpr int kRopeColumns = Config::kHeadDim - Config::kValueDim;
  static constexpr bool kQuantised = formats::kQuantised<typename Config::Format>;
  // The follower multiplies P by the first ones, and the leader by the others. The more the follower has, the more of
  // the softmax it hides, and the less time its parts have to be filled again.
  static constexpr int kLeaders = kQuantised ? 2 : 1;
  static constexpr int kFollowers = kCount - kLeaders;
  // The leader holds part 0 of the queries in registers, unless the loaders need those. That saves bandwidth of shared
  // memory, of which S = Q K^T would take all, and gives part 0 of the tokens a third stage.
  static constexpr bool kHoldsQueries = !kQuantised;

  // Parts are needed first if they were free first, and the one with a third stage is freed last.
  static constexpr int in_scores(int turn) {
    if (!kHoldsQueries) return (kFollowers + turn) % kCount;
    return turn == 0 ? 0 : turn == 1 ? kCount - 1 : turn - 1;
  }
  static constexpr int in_follower(int turn) { return (turn + kHoldsQueries) % kFollowers; }
  // The rope columns have arrived by this turn of the scores.
  static constexpr int kRopeTurn = kQuantised ? kCount - 1 : 1;

  using Tile = SharedTile<kTileKeys, round_up(Config::kHeadDim, kPanelColumns)>;
  using Part = SharedTile<kTileKeys, kColumns>;
  using Rope = SharedTile<kTileKeys, kPanelColumns>;

  static bool has_rope(int part) { return kRopeColumns != 0 && part == kCount - 1; }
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
  // With kHoldsQueries part 0 takes this one, which spans the tiles of both. The queries' part 0 passes through it too.
  TilePipeline<Tile, kStages + 1> deep{kDeepBarriers, 0};
  Pipeline<1> exchange{aligned_shared_memory() + kControl + Pipeline<1>::kBytes};
  Pipeline<4> presence{aligned_shared_memory() + kPresenceBarriers};
  Pipeline<2> work{aligned_shared_memory() + kWorkBarriers};

  template <int kPart>
  auto stages_of() const {
    if constexpr (kPart == 0 && Parts<Config>::kHoldsQueries) {
      return deep;
    } else {
      return tokens.sibling(kPart);
    }
  }

  void advance_tile() {
    tokens.advance();
    deep.advance();
  }

  u32 work_address() const { return aligned_shared_memory() + kWorkTiles + work.stage() * sizeof(WorkTile<Config>); }
  u32 presence_address() const { return aligned_shared_memory() + kPresenceBits + presence.stage() * sizeof(Presence); }
  static u32 exchange_address() { return aligned_shared_memory() + kExchange; }

  // The whole block calls this.
  void init() const {
    if (thread_index() == 0) {
      queries.init(1, kWarpgroupWarps);
      work.init(1, 2 * kWarpgroupWarps);
      deep.init(1, kWarpgroupWarps);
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
  static constexpr int kDeepBarriers = kTokenBarriers + Parts<Config>::kCount * Tokens::kBytes;
  static constexpr int kPresenceBarriers = kDeepBarriers + Pipeline<kStages + 1>::kBytes;
  static constexpr int kPresenceBits = kPresenceBarriers + Pipeline<4>::kBytes;
  static constexpr int kWorkBarriers = kPresenceBits + 4 * sizeof(Presence);
  static constexpr int kWorkTiles = kWorkBarriers + Pipeline<2>::kBytes;
  static_assert(kWorkTiles + 2 * sizeof(WorkTile<Config>) <= Layout{Config::kHeadDim}.shared_bytes());
};

}  // namespace kg::mla::sm90
