// Brings cached tokens to shared memory for MLA's portable main loop.
#pragma once

#include "mla/latent.cuh"
#include "sm80/cp_async.cuh"
#include "sm80/padded_tile.cuh"
#include "sm90/warpgroup.cuh"

namespace kg::mla::sm80 {

using attention::QueryTile;
using attention::WarpPlace;

template <class Config>
constexpr Layout layout_of() {
  return {Config::kTiling, Config::kTokenBytes};
}

// Streams the cache through a cp.async pipeline. Each warp copies a few whole tokens of a tile, and each of its first
// lanes finds one of them. A token's position and its page are read in different iterations, so no load waits for
// another.
template <class Config>
class KvLoader {
  using Element = typename Config::Element;
  using Format = typename Config::Format;
  using Slot = typename TokenFinder<Config>::Slot;
  static constexpr Layout kLayout = layout_of<Config>();
  static constexpr bool kQuantised = formats::kQuantised<Format>;
  static constexpr int kStages = kLayout.tiling.stages;
  static constexpr int kKeys = kLayout.tiling.keys();
  static constexpr int kWarpTokens = kKeys / kLayout.tiling.warps();
  static constexpr int kStageOffset = kLayout.stage_offset();
  static constexpr int kStagePitch = kLayout.stage_pitch();
  static constexpr int kStageBytes = kLayout.stage_bytes();
  static constexpr int kPresenceOffset = kLayout.presence_offset();

 public:
  using Tile = PaddedTile<kLayout.pitch()>;

  // Whether each warp dequantises what it multiplies. Otherwise the block dequantises whole tiles.
  static constexpr bool kWarpsDequantise = [] {
    if constexpr (kQuantised)
      return Config::kTiling.row_warps == 1 && Config::kValueDim == kColumnWarps * Format::kScaleGroup;
    return false;
  }();

  // The groups of copies in flight. A quantised stage is free as soon as it is dequantised.
  static constexpr int kAhead = kQuantised ? kStages : kStages - 1;

  // Free until the first wait_for_tile.
  static Tile spare_tile() { return {kQuantised ? dynamic_shared_memory() : stage_address(kStages - 1)}; }

  template <class Tiles>
  KvLoader(const Params& params, const QueryTile<Config>& tile, Span keys, const Tiles& tiles)
      : finder_{params, tile}, end_key_(keys.end) {
    int positions[kAhead + 2];
    Slot slots[kAhead + 1];
#pragma unroll
    for (int ahead = 0; ahead < kAhead + 2; ++ahead) positions[ahead] = own_position(tiles.first_key(ahead));
#pragma unroll
    for (int ahead = 0; ahead < kAhead + 1; ++ahead) slots[ahead] = finder_.look_up(positions[ahead]);
#pragma unroll
    for (int ahead = 0; ahead < kAhead; ++ahead) fetch(tiles.first_key(ahead), slots[ahead], ahead);
    next_slot_ = slots[kAhead];
    next_position_ = positions[kAhead + 1];
  }

  // The first barrier also proves that the tile before is used up.
  template <class Tiles>
  Tile wait_for_tile(const Tiles& tiles) {
    ++step_;
    cp_async_wait<kAhead - 1>();
    synchronise();
    if constexpr (kWarpsDequantise) return spare_tile();
    if constexpr (kQuantised) {
      dequantise_stage();
      __syncthreads();
    }
    refill(tiles);
    return kQuantised ? spare_tile() : Tile{stage_address(step_)};
  }

  // With kWarpsDequantise the four warps of a slice of the keys share nothing with the others, and wait only for each
  // other. The two groups then fall out of step, so that one dequantises while the other uses shared memory.
  static void synchronise() {
    if constexpr (kWarpsDequantise) {
      NamedBarrier<kColumnWarps * kWarpSize>{1 + WarpPlace<Config>::key_index()}.sync();
    } else {
      __syncthreads();
    }
  }

  // With kWarpsDequantise the main loop calls this, once all warps have read the current stage.
  template <class Tiles>
  void refill(const Tiles& tiles) {
    fetch(tiles.first_key(kAhead), next_slot_, step_ + kAhead);
    next_slot_ = finder_.look_up(next_position_);
    next_position_ = own_position(tiles.first_key(kAhead + 2));
  }

  u32 stored_token(int key) const { return stage_address(step_) + key * kStagePitch; }

  // With `indices`: whether this key of the current tile, which is even, and the next one exist.
  Int2 presence_of(int key) const { return load_shared_ints(presence_address(step_, key)); }

 private:
  static u32 stage_address(u32 step) { return dynamic_shared_memory() + kStageOffset + step % kStages * kStageBytes; }
  static u32 presence_address(u32 step, int key) {
    return dynamic_shared_memory() + kPresenceOffset + (step % (kStages + 1) * kKeys + key) * sizeof(int);
  }

  static int own_key() { return warp_index() * kWarpTokens + lane_index(); }
  static bool has_own_key() { return lane_index() < kWarpTokens; }

  int own_position(int first_key) const {
    const int key = first_key + own_key();
    return !has_own_key() || key >= end_key_ ? -1 : finder_.position_of(key);
  }

  void fetch(int first_key, Slot slot, u32 step) const {
    if (first_key < end_key_) {
      copy_async(stage_address(step), slot);
      if (Config::kListedKeys != 0 && has_own_key()) {
        store_shared(presence_address(step, own_key()), u32{finder_.exists(slot)});
      }
    }
    cp_async_commit();
  }

  // A token that does not exist becomes zeros. The lanes take consecutive bytes across the tokens' ends, so that every
  // copy fills its sectors.
  void copy_async(u32 stage, Slot slot) const {
    constexpr Layout kShared = layout_of<Config>();
    constexpr int kTokenCopies = kShared.token_bytes / Config::kAlignment;
    const u64 own = finder_.address_of(slot);
    const u32 rows = stage + warp_index() * kWarpTokens * kShared.stage_pitch();
    const u32 lane = lane_index();
#pragma unroll
    for (u32 first = 0; first < kWarpTokens * kTokenCopies; first += kWarpSize) {
      // If the lanes span two tokens at most, a comparison does for the division.
      const u32 copy = first % kTokenCopies + lane;
      const u32 later = kTokenCopies >= kWarpSize ? copy >= kTokenCopies : copy / kTokenCopies;
      const u32 token = first / kTokenCopies + later;
      const u32 byte = (copy - later * kTokenCopies) * Config::kAlignment;
      const u64 source = from_lane(own, token);
      const u32 gap = byte >= kShared.stored_rope_offset() ? kShared.rope_offset() - kShared.stored_rope_offset() : 0;
      if (first + kWarpSize <= kWarpTokens * kTokenCopies || token < kWarpTokens) {
        cp_async<Config::kAlignment>(rows + token * kShared.stage_pitch() + byte + gap, source + byte, source != 0);
      }
    }
  }

  void dequantise_stage() const {
    constexpr Layout kShared = layout_of<Config>();
    constexpr int kLatent = kShared.latent_dim();
    constexpr int kScales = formats::bytes_for<Format>(kLatent);
    const Tile tile = spare_tile();
    const u32 stage = stage_address(step_);
    for_each_vec<kLatent>([&](int key, int column) {
      const u32 row = stage + key * kShared.stage_pitch();
      const float scale = Format::load_shared_scale(row + kScales + column / Format::kScaleGroup * Format::kScaleBytes);
      const auto packed = Format::load_shared(row + formats::bytes_for<Format>(column));
      store_shared(tile.at(key, column), Format::template dequantise<Element>(packed, scale));
    });
    for_each_vec<kShared.rope_dim()>([&](int key, int column) {
      const Vec16 stored = load_shared_vec(stage + key * kShared.stage_pitch() + kShared.rope_offset() + 2 * column);
      store_shared(tile.at(key, kLatent + column), Format::template dequantise_rope<Element>(stored));
    });
  }

  // Calls visit(key, first column) for this thread's vectors of a tile.
  template <int kColumns, class Visit>
  static void for_each_vec(Visit visit) {
    constexpr u32 kVecs = larger(kColumns / 8, 1);
    for_each_own<kLayout.tiling.threads(), kKeys * kColumns / 8>([&](u32 vec) { visit(vec / kVecs, vec % kVecs * 8); });
  }

  TokenFinder<Config> finder_;
  int end_key_;
  u32 step_ = ~0U;  // the number of the current tile
  Slot next_slot_;
  int next_position_;
};

}  // namespace kg::mla::sm80
