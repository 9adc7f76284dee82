// What an attention kernel is specialised for. The generated source defines a struct of constants that satisfies one of
// the concepts here, and instantiates a kernel with it. The host includes this file too.
#pragma once

#include "common/tile_sizes.cuh"

namespace kg::attention {

// The keys that causality and a sliding window leave visible.
struct Band {
  bool causal;
  int window;  // 0 for none
  // The queries form a tree, so the window may see each at the position of any of them. See tree.cuh.
  bool tree = false;

  // No query at these positions sees a key outside the result.
  constexpr Span keys_seen_by_any(Span positions, int q_len, int kv_len) const {
    if (tree) return keys_between(kv_len - q_len, (causal ? positions.end : kv_len) - 1, kv_len);
    return keys_between(positions.begin, positions.end - 1, kv_len);
  }

  // Every query at these positions sees all keys of the result.
  constexpr Span keys_seen_by_all(Span positions, int q_len, int kv_len) const {
    if (tree) return {keys_between(kv_len - 1, kv_len - 1, kv_len).begin, kv_len - q_len};
    return keys_between(positions.end - 1, positions.begin, kv_len);
  }

  // From the first key that one query sees to the last that another does.
  constexpr Span keys_between(int for_begin, int for_end, int kv_len) const {
    const auto held = [&](i64 key) { return static_cast<int>(clamped<i64>(key, 0, kv_len)); };
    const int begin = window == 0 ? 0 : held(i64{for_begin} - window + 1);
    if (causal) return {begin, clamped(for_end + 1, 0, kv_len)};
    return {begin, window == 0 ? kv_len : held(i64{for_end} + window)};
  }
};

// For the TileList of mask.cuh.
inline constexpr int kTileListBytes = 1024;

// How a block's warps divide its work, and the shared memory that follows from it on sm_80. A row is one query head of
// one token. GQA is packed: the heads that share a KV head are neighbouring rows, so they share its loads.
struct Tiling {
  int head_dim;
  int value_dim;
  int row_warps;
  int warp_rows;
  int key_warps;  // each takes a slice of every key tile; their results are merged at the end
  int warp_keys;
  int value_warps;   // each takes a slice of the value columns, for values too wide for one warp's registers
  int stages;        // key tiles, and value tiles, in shared memory
  int kv_bits;       // of a value in the cache
  bool lists_tiles;  // for a mask expression
  // Each warp dequantises its own fragments, to fp16. Otherwise the block dequantises whole tiles in shared memory.
  bool dequantises_fragments = false;
  bool fp16_values = false;  // whole tiles of values are dequantised to fp16, whatever the queries' type

  constexpr bool quantised() const { return kv_bits < 16; }
  constexpr bool dequantises_tiles() const { return quantised() && !dequantises_fragments; }
  constexpr bool forces_fp16_weights() const { return dequantises_fragments || fp16_values; }
  constexpr int warps() const { return row_warps * key_warps * value_warps; }
  constexpr int threads() const { return warps() * kWarpSize; }
  constexpr int rows() const { return row_warps * warp_rows; }
  constexpr int keys() const { return key_warps * warp_keys; }

  // Widths in shared memory, padded with zeros.
  constexpr int key_columns() const { return round_up(head_dim, 16); }
  constexpr int value_columns() const {
    return round_up(value_dim, value_warps == 1 ? 16 : value_warps * kPanelColumns);
  }
  constexpr int warp_value_columns() const { return value_columns() / value_warps; }

  // The vectors in a row of a stage's panel. Half as many save padding for quantised heads such as those of 64.
  constexpr int stage_panel_vecs() const {
    const auto fills_panels = [&](int columns) { return ceil_div(columns, kPanelColumns) * kv_bits % 16 == 0; };
    return !dequantises_fragments || (fills_panels(key_columns()) && fills_panels(warp_value_columns())) ? 8 : 4;
  }

  // In the main loop: the queries, a dequantised tile each of keys and values if there are such, the stages of keys,
  // the stages of values, the factors of queries that were scaled into fp16, and a list of tiles.
  constexpr int key_tile_bytes() const { return shared_tile_bytes(keys(), key_columns()); }
  constexpr int tile_pair_bytes() const { return key_tile_bytes() + shared_tile_bytes(keys(), value_columns()); }
  constexpr int stages_bytes() const { return stages * tile_pair_bytes() * kv_bits / 16; }
  constexpr int dequantised_offset() const { return shared_tile_bytes(rows(), key_columns()); }
  constexpr int key_stages_offset() const {
    return dequantised_offset() + (dequantises_tiles() ? tile_pair_bytes() : 0);
  }
  constexpr int value_stages_offset() const { return key_stages_offset() + stages * key_tile_bytes() * kv_bits / 16; }
  constexpr int row_factors_offset() const { return key_stages_offset() + stages_bytes(); }
  constexpr int tile_list_offset() const { return row_factors_offset() + (dequantises_fragments ? 4 * rows() : 0); }
  constexpr int loop_bytes() const { return tile_list_offset() + (lists_tiles ? kTileListBytes : 0); }

  // After it, in the same memory: the rounded output, or the rows of each key warp in fp32. Their padding holds the
  // statistics, and keeps the rows of one store in different banks.
  constexpr int exchange_pitch() const {
    return round_up(4 * value_columns(), 128) + (dequantises_fragments ? 64 : 32);
  }
  constexpr int epilogue_bytes() const {
    return key_warps == 1 ? shared_tile_bytes(rows(), value_columns()) : key_warps * rows() * exchange_pitch();
  }

  constexpr int shared_bytes() const { return larger(loop_bytes(), epilogue_bytes()); }
};

// What it takes to read a batch's metadata.
template <class Config>
concept BatchConfig = requires {
  int{Config::kKvHeads};
  int{Config::kGroupSize};   // query heads for each KV head
  int{Config::kPageSize};    // 0 for packed keys
  bool{Config::kCsr};        // kv_indptr and kv_indices, in place of block_table
  int{Config::kListedKeys};  // the length of each token's list of keys in sparse attention, else 0
  Band{Config::kBand};
};

// What it also takes to finish a row and to audit the batch.
template <class Config>
concept EpilogueConfig = BatchConfig<Config> && requires {
  typename Config::Element;
  int{Config::kValueDim};
  float{Config::kScale};
  float{Config::kSoftcap};  // 0 for none
  bool{Config::kHasScore};  // then there are score(point) and kLongScore
  bool{Config::kHasValueScale};
  bool{Config::kSinks};
};

// What a main loop needs besides.
template <class Config>
concept LoopConfig = EpilogueConfig<Config> && requires {
  typename Config::Format;  // of formats/
  int{Config::kHeadDim};
  Tiling{Config::kTiling};  // with lists_tiles there are mask(point or box) and kLongMask
  bool{Config::kAlibi};
  bool{Config::kHasInputs};  // then the argument is a ParamsWithInputs
};

}  // namespace kg::attention
