// A token's place in a paged cache. No slot, however wrong, leads outside the cache.
#pragma once

#include "kv/params.cuh"
#include "primitives/memory.cuh"

namespace kg::kv {

inline i64 read_entry(const Indices& indices, int token) {
  return indices.element_bytes == 8 ? read_constant<i64>(indices.address, token) : read_index(indices.address, token);
}

struct Slot {
  bool exists;
  u32 page;
  u32 offset;

  template <int kPageSize>
  static Slot read(const Indices& slots, int token, int page_count) {
    // A negative slot becomes a huge one.
    const u64 slot = read_entry(slots, token);
    return {slot / kPageSize < page_count, static_cast<u32>(slot / kPageSize), static_cast<u32>(slot % kPageSize)};
  }
};

}  // namespace kg::kv
