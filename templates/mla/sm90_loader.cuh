// The loader warps of Hopper's MLA. Each gathers one part of the columns of the queries and of every tile of tokens, at
// its own pace, so the copies of the others are in flight while it waits or dequantises.
#pragma once

#include "mla/sm90_gather.cuh"
#include "sm90/tma.cuh"

namespace kg::mla::sm90 {

// A walk over a work tile's keys that finds their tokens. A token's position, its page and the token itself are read in
// different steps, so no load waits for another.
template <class Config>
class TokenWalk {
 public:
  struct Slots {
    typename TokenFinder<Config>::Slot own[kPasses];
  };

  TokenWalk(const Params& params, const QueryTile<Config>& tile, Span keys) : finder_{params, tile}, keys_(keys) {
    const Positions first = positions_of(0);
    const Positions second = positions_of(1);
    positions_ = positions_of(2);
    next_ = look_up(first);
    later_ = look_up(second);
  }

  const Span& keys_left() const { return keys_; }
  u64 next_address(int pass) const { return finder_.address_of(pass == 0 ? next_.own[0] : next_.own[1]); }

  Slots take() {
    const Slots slots = next_;
    keys_.begin += kTileKeys;
    next_ = later_;
    later_ = look_up(positions_);
    positions_ = positions_of(2);
    return slots;
  }

  RowAddresses addresses_of(const Slots& slots) const {
    return {finder_.address_of(slots.own[0]), finder_.address_of(slots.own[1])};
  }

 private:
  struct Positions {
    int own[kPasses];
  };

  Positions positions_of(int tiles_ahead) const {
    const auto position = [&](int pass) {
      const int key = keys_.begin + tiles_ahead * kTileKeys + RowAddresses::own_row(pass);
      return key < keys_.end ? finder_.position_of(key) : -1;
    };
    return {position(0), position(1)};
  }

  Slots look_up(const Positions& positions) const {
    return {finder_.look_up(positions.own[0]), finder_.look_up(positions.own[1])};
  }

  TokenFinder<Config> finder_;
  Span keys_;
  Slots next_;
  Slots later_;
  Positions positions_;
};

template <class Config>
class Loader {
  using Parts = sm90::Parts<Config>;
  using Tile = typename Parts::Tile;
  static constexpr int kPassWarps = Parts::kCount / kPasses;

 public:
  Loader(const Params& params, int part) : params_(params), part_(part) {}

  void load(WorkTile<Config> work) {
    work.keys = work.keys.empty() ? Span{} : Span{work.keys.begin / kTileKeys * kTileKeys, work.keys.end};
    announce(shared_.work, shared_.work_address(), work);
    if (work.keys.empty()) return;
    const QueryTile<Config>& tile = work.tile;
    if (takes_own_row()) prefetch(query_of(tile, prefetched_pass()), 2 * Config::kHeadDim);
    const bool prefetches = takes_own_row() && prefetches_own_row(tile);
    bool has_queries = false;
#pragma unroll 1
    for (TokenWalk<Config> walk(params_, tile, work.keys); !walk.keys_left().empty();) {
      // Slots past the end may hold NaN, which only cp.async can replace with zeros.
      const bool takes_boxes = has_map() && has_queries && walk.keys_left().size() >= kTileKeys;
      const auto slots = walk.take();
      const RowAddresses tokens = walk.addresses_of(slots);
      const auto prefetch_next = [&] {
        if (prefetches) prefetch(walk.next_address(prefetched_pass()), Config::kTokenBytes);
      };
      if constexpr (Config::kListedKeys != 0) {
        const Presence presence{tokens.presence()};
        announce(shared_.presence, shared_.presence_address(), presence);
        if (presence.bits == 0) continue;
      }
      if (!has_queries) start_queries(tile);
      has_queries = true;
      if constexpr (Parts::kQuantised) {
        const QuantisedPart<Config> part(tokens, part_);
        prefetch_next();
        part.dequantise_into(wait_for_stage());
      } else {
        takes_boxes ? start_boxes(slots) : start_rows(tokens, /*takes_query_tile=*/false);
        prefetch_next();
      }
      if (!takes_boxes) commit();
      shared_.advance_tile();
    }
  }

  void finish() { announce(shared_.work, shared_.work_address(), WorkTile<Config>{}); }

 private:
  bool is_deep() const { return Parts::kHoldsQueries && part_ == 0; }
  Mbarrier full() const { return is_deep() ? shared_.deep.full() : shared_.tokens.sibling(part_).full(); }

  Tile wait_for_stage() const {
    is_deep() ? shared_.deep.wait_empty() : shared_.tokens.sibling(part_).wait_empty();
    return is_deep() ? shared_.deep.tile() : shared_.tokens.tile();
  }

  void commit() const {
    cp_async_wait_all();
    fence_proxy_async();
    full().arrive();
  }

  u64 query_of(const QueryTile<Config>& tile, int pass) const {
    const int row = RowAddresses::own_row(pass);
    return tile.has_row(row) ? tile.address_in(params_.q, row) : 0;
  }

  // A part is free for too short a time to come from DRAM, so whole rows are brought to L2 a tile ahead. They are
  // divided among the warps, and among the blocks that take a token's heads. The tokens of a long query find their keys
  // in L2 anyway.
  bool takes_own_row() const { return lane_index() % kPassWarps == part_ % kPassWarps; }
  static bool prefetches_own_row(const QueryTile<Config>& tile) {
    constexpr u32 kBlocks = QueryTile<Config>::kTokenTiles;
    const u32 block = static_cast<u32>(tile.rows.begin) % Config::kGroupSize / kTileKeys;
    return tile.sequence.q_len <= kMostDecodeTokens && lane_index() / kPassWarps % kBlocks == block;
  }
  int prefetched_pass() const { return part_ / kPassWarps; }
  static void prefetch(u64 row, int bytes) {
    if (row != 0) bulk_prefetch_to_l2(row, bytes);
  }

  // The first loader tells the warpgroups that multiply.
  template <class Messages, class Message>
  void announce(Messages& pipeline, u32 address, const Message& message) const {
    if (part_ != 0) return;
    pipeline.wait_empty();
    if (lane_index() == 0) store_shared_as(address, message);
    pipeline.full().arrive();
    pipeline.advance();
  }

  // Into the next stage, or into the tile of the queries.
  void start_rows(const RowAddresses& rows, bool takes_query_tile) const {
    const PlainPart<Config> part(rows, part_);
    if (takes_query_tile) shared_.queries.wait_empty();
    part.copy_async(takes_query_tile ? shared_.queries.tile() : wait_for_stage());
  }

  const MappedParams& mapped() const { return static_cast<const MappedParams&>(params_); }
  bool has_map() const { return Config::kBoxKeys != 0 && mapped().has_map != 0; }

  // The lane that has a box's first row copies it. A page that does not exist is outside the map, and gives zeros.
  void start_boxes(const typename TokenWalk<Config>::Slots& slots) const {
    if constexpr (Config::kBoxKeys != 0) {
      const Tile stage = wait_for_stage();
      full().arrive_expecting(Parts::Part::kBytes + (Parts::has_rope(part_) ? Parts::Rope::kBytes : 0));
#pragma unroll
      for (int pass = 0; pass * kWarpSize <= kTileKeys - Config::kBoxKeys; ++pass) {
        const int row = RowAddresses::own_row(pass);
        if (row % Config::kBoxKeys != 0) continue;
        const auto [page, offset] = slots.own[pass];
        const auto load_panel = [&](int column) {
          const int at[]{column, 0, static_cast<int>(offset), static_cast<int>(page)};
          tma_load(stage.cursor(row, column / kVecColumns).address, mapped().map, at, full());
        };
#pragma unroll
        for (int column = 0; column < Parts::kColumns; column += kPanelColumns)
          load_panel(part_ * Parts::kColumns + column);
        if (Parts::has_rope(part_)) load_panel(Config::kValueDim);
      }
      __syncwarp();
    }
  }

  // They count as arrived with the first tokens, except in a stage of their own.
  void start_queries(const QueryTile<Config>& tile) {
    start_rows({query_of(tile, 0), query_of(tile, 1)}, /*takes_query_tile=*/!is_deep());
    if (is_deep()) commit();
    shared_.queries.advance();
    shared_.deep.advance();
  }

  const Params& params_;
  int part_;
  SharedStorage<Config> shared_;
};

}  // namespace kg::mla::sm90
