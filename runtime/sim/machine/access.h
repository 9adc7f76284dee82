#pragma once

#include <string_view>

#include "runtime/sim/ptx/type.h"

namespace kernelgen::sim {

class Warp;

// What an access to global memory means to other blocks.
struct MemoryOrder {
  bool within_block : 1 = false;  // its scope, so that to other blocks it is not strong
  bool observes : 1 = false;      // a load or an atom. A red learns nothing, so it cannot acquire
  bool acquires : 1 = false;
  bool releases : 1 = false;
  bool non_coherent : 1 = false;  // ld.global.nc or ldu
};

// One warp instruction's access to memory.
struct Access {
  enum class Effect : U8 { kRead, kWrite, kUpdate };

  Space space;
  Effect effect;
  U32 bytes;  // of each lane; also the alignment
  Mask lanes;
  Lanes<U64> addresses;
  bool strong = false;      // atomic, volatile or with memory-order semantics: two such accesses never race
  bool collective = false;  // the warp acts as one, so none of its lanes can overtake the access
  MemoryOrder order = {};
  const Lanes<U32>* shortened = nullptr;  // global reads of fewer than `bytes`

  bool writes() const { return effect != Effect::kRead; }
  U32 bytes_of(int lane) const { return shortened != nullptr ? (*shortened)[lane] : bytes; }
  std::string_view noun() const {
    if (effect == Effect::kUpdate) return "atomic update";
    return writes() ? "write" : "read";
  }
};

inline constexpr U32 kMaxAccessBytes = 32;
using LaneBytes = std::array<std::byte, kMaxAccessBytes>;

// Where a space lies among generic addresses. The windows are beyond any host address.
constexpr U64 window_base(Space space) {
  return space <= Space::kConst ? 0 : (U64{0xfff0} + static_cast<U64>(space)) << 48;
}

constexpr Space space_of(U64 generic_address) {
  for (const Space space : {Space::kShared, Space::kLocal, Space::kParam}) {
    if (generic_address >> 48 == window_base(space) >> 48) return space;
  }
  return Space::kGlobal;
}

// Each of these checks the access and counts it.
void load(Warp& warp, const Access& access, Lanes<LaneBytes>& data);
void store(Warp& warp, const Access& access, const Lanes<LaneBytes>& data);
Lanes<std::byte*> locate_for_update(Warp& warp, const Access& access);
// A store to shared memory that nobody may touch until the thread has waited for it.
void store_asynchronously(Warp& warp, const Access& access, const Lanes<LaneBytes>& data);

// Shared memory that one thread names as a whole.
struct SharedObject {
  Space space;  // shared or generic
  U64 address;
  U64 bytes;
  U32 alignment;
  std::string_view noun;
};

// Checks its alignment and bounds.
U32 shared_offset(Warp& warp, int lane, const SharedObject& object);

}  // namespace kernelgen::sim
