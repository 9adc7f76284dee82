// Multi-head latent attention (DeepSeek-V2, 2024) with absorbed weights. A cached token is one key for all heads, and
// its first kv_lora_rank channels are the value too. So MLA is attention with one KV head: it has attention's
// schedulers, softmax and epilogue, around main loops that load each token once.
#pragma once

#include "attention/batch.cuh"
#include "formats/format.cuh"
#include "mla/params.cuh"

namespace kg::mla {

template <class Config>
concept CombineConfig = requires {
  typename Config::Element;
  Config::kGroupSize;  // all the heads
  Config::kValueDim;   // kv_lora_rank
  Config::kScale;
  Config::kPageSize;
  Config::kListedKeys;  // topk, or 0 without `indices`
};

template <class Config>
concept LoopConfig = CombineConfig<Config> && formats::KvFormat<typename Config::Format> && requires {
  Config::kHeadDim;     // kv_lora_rank + rope_dim
  Config::kTokenBytes;  // in the cache
  Config::kAlignment;   // of a token there
  Config::kBoxKeys;     // that one TMA copy takes. Unless it is 0, the argument is a MappedParams
  attention::Tiling{Config::kTiling};
};

template <class Config>
struct AsAttention : Config {
  static constexpr int kKvHeads = 1;
  static constexpr attention::Band kBand = {.causal = true};
  static constexpr float kSoftcap = 0;
  static constexpr bool kCsr = false;
  static constexpr bool kHasScore = false;
  static constexpr bool kHasValueScale = false;
  static constexpr bool kSinks = false;
};

// Finds a query tile's keys in the cache. position_of and look_up each wait on one load.
template <class Config>
struct TokenFinder {
  struct Slot {
    u32 page;  // out of range if there is no token to read
    u32 offset;
  };

  const Params& params;
  const attention::QueryTile<Config>& tile;

  int position_of(int key) const {
    if constexpr (Config::kListedKeys == 0) return key;
    return read_index(params.indices.row(tile.sequence.first_token + tile.rows.begin / Config::kGroupSize), key);
  }

  bool is_cached(u32 position) const { return position < tile.sequence.kv_len; }

  Slot look_up(u32 position) const {
    const int page =
        is_cached(position) ? read_index(tile.sequence.page_table(params), position / Config::kPageSize) : -1;
    return {static_cast<u32>(page), position % Config::kPageSize};
  }

  bool exists(Slot slot) const { return slot.page < params.page_count; }

  // 0 if there is no token.
  u64 address_of(Slot slot) const {
    return exists(slot) ? params.k.first_page.at(slot.offset, 0) + slot.page * params.k.page_stride : 0;
  }
};

}  // namespace kg::mla
