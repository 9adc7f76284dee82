// The loader warps of Hopper's MLA. Each gathers one part of the columns of the queries and of every tile of tokens, at
// its own pace, so the copies of the others are in flight while it waits or dequantises.
#pragma once

#include "common/elements.cuh"
#include "mla/sm90_shared.cuh"
#include "sm90/row_gather.cuh"
#include "sm90/tma.cuh"
#include "sm90/warp_rows.cuh"

namespace kg::mla::sm90 {

inline constexpr int kPasses = kTileKeys / kWarpSize;

// The addresses of a tile's rows, spread over the lanes as RowGather wants them. A row that does not exist has 0.
struct RowAddresses {
  using Order = RowGather<SharedTile<kTileKeys, kPanelColumns>, kPanelBytes>;

  u64 own[kPasses];

  static int own_row(int pass) { return pass * kWarpSize + Order::own_row(lane_index()); }

  // The place of a row's bit in presence(). Those of rows with no bit in common add up.
  static constexpr int bit_of(int row) { return row / kWarpSize * kWarpSize + Order::lane_of(row % kWarpSize); }
  u64 presence() const { return lanes_where(own[0] != 0) | u64{lanes_where(own[1] != 0)} << kWarpSize; }

  template <int kWidth, class Tile>
  void copy_async(Tile tile, int first_byte) const {
    RowGather<Tile, 2 * kWidth> gather(tile, lane_index());
#pragma unroll 1
    for (int first = 0; first < kTileKeys; first += kWarpSize) {
      const u64 row = first == 0 ? own[0] : own[1];
      gather.copy_pass(first, row + first_byte, row != 0);
    }
  }
};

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
    positions_ = positions_of(1);
    next_ = look_up(first);
  }

  const Span& keys_left() const { return keys_; }
  const Slots& peek() const { return next_; }

  Slots take() {
    const Slots slots = next_;
    keys_.begin += kTileKeys;
    next_ = look_up(positions_);
    positions_ = positions_of(1);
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
  Positions positions_;
};

// One part of a tile of quantised tokens, which waits in a warp's registers until its stage is free.
template <class Config>
class QuantisedPart {
  using Element = typename Config::Element;
  using Format = typename Config::Format;
  using Part = typename Parts<Config>::Part;
  static_assert(Part::kColumns == Format::kScaleGroup && formats::bytes_for<Format>(Part::kColumns) == kPanelBytes);

 public:
  QuantisedPart(const RowAddresses& tokens, int part) {
    const u32 own_byte = part * kPanelBytes + own_vec() * kVecBytes;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const u64 own = tokens.own[pass];
      scales_[pass] = own != 0 ? load_global<float>(own + formats::bytes_for<Format>(Config::kValueDim), part) : 0;
#pragma unroll
      for (int turn = 0; turn < kPanelVecs; ++turn) {
        const u64 token = of_row(own, turn);
        vecs_[pass][turn] = token != 0 ? load_global<Vec16>(token + own_byte) : Vec16{};
      }
    }
  }

  // A lane's values fill two vectors. Which comes first alternates by panel, so that eight lanes meet no bank conflict.
  void dequantise_into(Part part) const {
    const bool starts_high = own_vec() >= kPanelVecs / 2;
    const auto cursor = part.cursor(lane_index() / kPanelVecs, 2 * own_vec() + starts_high);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int turn = 0; turn < kPanelVecs; ++turn) {
        const float scale = of_row(scales_[pass], turn);
        const auto [first, second, third, fourth] = vecs_[pass][turn].words;
        const typename Format::Packed low{first, second}, high{third, fourth};
        const int rows = pass * kWarpSize + turn * kRowsPerCopy;
        store_shared(cursor.step(rows, 0), Format::template dequantise<Element>(starts_high ? high : low, scale));
        store_shared(cursor.step(rows, 1), Format::template dequantise<Element>(starts_high ? low : high, scale));
      }
    }
  }

 private:
  static int own_vec() { return lane_index() % kPanelVecs; }

  template <class T>
  static T of_row(T own, int turn) {
    return __shfl_sync(kAllLanes, own, turn, kPanelVecs);
  }

  Vec16 vecs_[kPasses][kPanelVecs];
  float scales_[kPasses];
};

template <class Config>
class Loader {
  using Element = typename Config::Element;
  using Format = typename Config::Format;
  using Parts = sm90::Parts<Config>;
  using Tile = typename Parts::Tile;

 public:
  Loader(const Params& params, int part) : params_(params), part_(part) {}

  void load(WorkTile<Config> work) {
    work.keys = work.keys.empty() ? Span{} : Span{work.keys.begin / kTileKeys * kTileKeys, work.keys.end};
    announce(shared_.work, shared_.work_address(), work);
    if (work.keys.empty()) return;
    const QueryTile<Config>& tile = work.tile;
    if (takes_own_row()) prefetch(queries_of(tile), 2 * Config::kHeadDim);
    const bool prefetches = takes_own_row() && prefetches_own_row(tile);
    bool has_queries = false;
#pragma unroll 1
    for (TokenWalk<Config> walk(params_, tile, work.keys); !walk.keys_left().empty();) {
      // Slots past the end may hold NaN, which only cp.async can replace with zeros.
      const bool takes_boxes = has_map() && has_queries && walk.keys_left().size() >= kTileKeys;
      const auto slots = walk.take();
      const RowAddresses tokens = walk.addresses_of(slots);
      const auto prefetch_next = [&] {
        if (prefetches) prefetch(walk.addresses_of(walk.peek()), Config::kTokenBytes);
      };
      if constexpr (Config::kListedKeys != 0) {
        const Presence presence{tokens.presence()};
        announce(shared_.presence, shared_.presence_address(), presence);
        if (presence.bits == 0) continue;
      }
      if constexpr (formats::kQuantised<Format>) {
        if (!has_queries) start_queries(tile);
        const QuantisedPart<Config> part(tokens, part_);
        prefetch_next();
        stages().wait_empty();
        dequantise(part, tokens);
      } else {
        stages().wait_empty();
        takes_boxes ? start_boxes(slots) : copy_async(tokens, shared_.tokens.tile());
        // The queries' place is free later than the stage.
        if (!has_queries) start_queries(tile);
        prefetch_next();
      }
      if (!takes_boxes) {
        cp_async_wait_all();
        stages().commit();
      }
      shared_.tokens.advance();
      has_queries = true;
    }
  }

  void finish() { announce(shared_.work, shared_.work_address(), WorkTile<Config>{}); }

 private:
  auto stages() const { return shared_.tokens.sibling(part_); }
  bool has_rope() const { return Parts::kRopeColumns != 0 && part_ == Parts::kWithRope; }

  RowAddresses queries_of(const QueryTile<Config>& tile) const {
    RowAddresses rows;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = RowAddresses::own_row(pass);
      rows.own[pass] = tile.has_row(row) ? tile.address_in(params_.q, row) : 0;
    }
    return rows;
  }

  // A part is free for too short a time to come from DRAM, so whole rows are brought to L2 a tile ahead. They are
  // divided among the warps, and among the blocks that take a token's heads. The tokens of a long query find their keys
  // in L2 anyway.
  bool takes_own_row() const { return lane_index() % Parts::kEach == part_ % Parts::kEach; }
  static bool prefetches_own_row(const QueryTile<Config>& tile) {
    constexpr u32 kBlocks = QueryTile<Config>::kTokenTiles;
    const u32 block = static_cast<u32>(tile.rows.begin) % Config::kGroupSize / kTileKeys;
    return tile.sequence.q_len <= kMostDecodeTokens && lane_index() / Parts::kEach % kBlocks == block;
  }
  void prefetch(const RowAddresses& rows, int bytes) const {
    const u64 row = part_ < Parts::kEach ? rows.own[0] : rows.own[1];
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

  void copy_async(const RowAddresses& rows, Tile tile) const {
    rows.copy_async<Parts::kColumns>(Parts::part_of(tile, part_), 2 * Parts::kColumns * part_);
    copy_rope_async(rows, tile, 2 * Config::kValueDim);
  }

  void copy_rope_async(const RowAddresses& rows, Tile tile, int first_byte) const {
    if constexpr (Parts::kRopeColumns != 0) {
      if (has_rope()) rows.copy_async<Parts::kRopeColumns>(Parts::rope_of(tile), first_byte);
    }
  }

  const MappedParams& mapped() const { return static_cast<const MappedParams&>(params_); }
  bool has_map() const { return Config::kBoxKeys != 0 && mapped().has_map != 0; }

  // The lane that has a box's first row copies it. A page that does not exist is outside the map, and gives zeros.
  void start_boxes(const typename TokenWalk<Config>::Slots& slots) const {
    if constexpr (Config::kBoxKeys != 0) {
      const Tile stage = shared_.tokens.tile();
      const Mbarrier full = stages().full();
      full.arrive_expecting(Parts::Part::kBytes + (has_rope() ? Parts::Rope::kBytes : 0));
#pragma unroll
      for (int pass = 0; pass * kWarpSize <= kTileKeys - Config::kBoxKeys; ++pass) {
        const int row = RowAddresses::own_row(pass);
        if (row % Config::kBoxKeys != 0) continue;
        const auto [page, offset] = slots.own[pass];
        const auto load_panel = [&](int column) {
          const int at[]{column, 0, static_cast<int>(offset), static_cast<int>(page)};
          tma_load(stage.cursor(row, column / kVecColumns).address, mapped().map, at, full);
        };
#pragma unroll
        for (int column = 0; column < Parts::kColumns; column += kPanelColumns)
          load_panel(part_ * Parts::kColumns + column);
        if (has_rope()) load_panel(Config::kValueDim);
      }
      __syncwarp();
    }
  }

  void start_queries(const QueryTile<Config>& tile) {
    shared_.queries.wait_empty();
    shared_.queries.advance();
    copy_async(queries_of(tile), shared_.queries.tile());
  }

  template <class Quantised>
  void dequantise(const Quantised& part, const RowAddresses& tokens) const {
    const Tile stage = shared_.tokens.tile();
    copy_rope_async(tokens, stage, Config::kTokenBytes - 2 * Parts::kRopeColumns);
    part.dequantise_into(Parts::part_of(stage, part_));
    if (Element::kIsBf16 || !has_rope()) return;
    cp_async_wait_all();
    for_each_vec_of_rows(Parts::rope_of(stage), 0, kTileKeys, 0, [](u32 vec, u64, int) {
      store_shared(vec, Format::template dequantise_rope<Element>(load_shared_vec(vec)));
    });
  }

  const Params& params_;
  int part_;
  SharedStorage<Config> shared_;
};

}  // namespace kg::mla::sm90
