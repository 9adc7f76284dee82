// Where the index cache holds the key of a token's slot: a page has all its codes, then all its scales.
#pragma once

#include "dsa/cache_params.cuh"
#include "kv/slot.cuh"

namespace kg::dsa {

struct CachedKey {
  static constexpr int kCodes = 128;

  bool exists;
  u64 codes;
  u64 scale;

  // A token past the call's last has none.
  template <int kPageSize>
  static CachedKey of_token(const CacheParams& params, u32 token) {
    if (token >= params.token_count) return {};
    const auto slot = kv::Slot::read<kPageSize>(params.slots, token, params.page_count);
    const u64 page = params.cache.row(slot.page);
    return {slot.exists, page + slot.offset * kCodes, page + kPageSize * kCodes + slot.offset * sizeof(float)};
  }

  // For one thread of the token.
  template <int kPageSize>
  void report_wrong_slot(const CacheParams& params, u32 token) const {
    if (exists || token >= params.token_count) return;
    kv::Slot::report_unless_padding<kPageSize>(params.faults, params.slots, token, params.page_count);
  }
};

}  // namespace kg::dsa
