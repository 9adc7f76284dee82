// dsa_append quantises a token's key into its slot of the index cache. dsa_gather reads it back as it is stored.
#pragma once

#include "dsa/quantise.cuh"
#include "kv/slot.cuh"

namespace kg::dsa {

template <class Config>
concept CacheConfig = requires {
  Config::kPageSize;
  Config::kAlignment;  // of a page, in bytes
};

// A page has the fp8 values of all its tokens, then their scales.
struct CachedKey {
  bool exists;
  u64 fp8;
  u64 scale;

  // A token past the call's last has none.
  template <int kPageSize>
  static CachedKey of_token(const CacheParams& params, u32 token) {
    if (token >= params.token_count) return {};
    const auto slot = kv::Slot::read<kPageSize>(params.slots, token, params.page_count);
    const u64 page = params.cache.row(slot.page);
    return {slot.exists, page + slot.offset * kHeadDim, page + kPageSize * kHeadDim + slot.offset * sizeof(float)};
  }

  // For one thread of the token.
  template <int kPageSize>
  void report_wrong_slot(const CacheParams& params, u32 token) const {
    if (exists || token >= params.token_count) return;
    kv::Slot::report_unless_padding<kPageSize>(params.faults, params.slots, token, params.page_count);
  }
};

// The key's reads do not wait for the slot: padding is rare, and a dependent read would double the latency.
template <CacheConfig Config>
void append(const CacheParams& params) {
  const u32 token = blockIdx.x * kAppendBlockTokens + threadIdx.x / kQuadSize;
  const auto cached = CachedKey::of_token<Config::kPageSize>(params, token);
  const QuantisedHead key =
      quantise_head<typename Config::Element, Config::kHadamard ? Transform::kHadamard : Transform::kNone>(
          {params.vectors.row(token), token < params.token_count});
  if (threadIdx.x % kQuadSize == 0) cached.template report_wrong_slot<Config::kPageSize>(params, token);
  if (!cached.exists) return;
#pragma unroll
  for (int vec = 0; vec < QuantisedHead::kVecs; ++vec) {
    store_aligned_to<Config::kAlignment>(cached.fp8 + QuantisedHead::first_channel(vec), key.vecs[vec]);
  }
  if (threadIdx.x % kQuadSize == 0) store_global(cached.scale, key.scale);
}

// A lane's eighth of a key: zeros if the token has no slot. The token's first lane has its scale.
struct GatheredVec {
  Vec16 fp8;
  u32 scale;

  static u32 index() { return threadIdx.x % kGatherTokenLanes; }

  template <int kAlignment>
  static GatheredVec read(const CachedKey& key) {
    if (!key.exists) return {};
    return {load_aligned_to<kAlignment, Vec16>(key.fp8 + index() * kVecBytes),
            index() == 0 ? load_global<u32>(key.scale) : 0};
  }

  // Rows of fp8 need only be aligned to eight bytes.
  void write(const CacheParams& params, u32 token) const {
    const u64 address = params.vectors.row(token) + index() * kVecBytes;
    if (address % kVecBytes == 0) {
      store_global(address, fp8);
    } else {
      store_aligned_to<8>(address, fp8);
    }
    if (index() == 0) store_global(params.scales, token, scale);
  }
};

// All slots are read first, then all keys, so that each kind of read is in flight together.
template <CacheConfig Config>
void gather(const CacheParams& params) {
  const auto token = [](int own) {
    return blockIdx.x * kGatherBlockTokens + (own * kGatherThreads + threadIdx.x) / kGatherTokenLanes;
  };
  CachedKey keys[kGatherOwnTokens];
  GatheredVec vecs[kGatherOwnTokens];
#pragma unroll
  for (int own = 0; own < kGatherOwnTokens; ++own)
    keys[own] = CachedKey::of_token<Config::kPageSize>(params, token(own));
#pragma unroll
  for (int own = 0; own < kGatherOwnTokens; ++own) vecs[own] = GatheredVec::read<Config::kAlignment>(keys[own]);
#pragma unroll
  for (int own = 0; own < kGatherOwnTokens; ++own) {
    if (token(own) < params.token_count) vecs[own].write(params, token(own));
    if (GatheredVec::index() == 0) keys[own].template report_wrong_slot<Config::kPageSize>(params, token(own));
  }
}

}  // namespace kg::dsa
