#pragma once

#include "runtime/sim/isa/decoder.h"
#include "runtime/sim/machine/access.h"
#include "runtime/sim/machine/warp.h"

// What the instructions that touch memory share.
namespace kernelgen::sim {

inline Lanes<U64> addresses_of(Warp& warp, Operand base, U64 offset) {
  Lanes<U64> addresses = warp.registers().read_any(base);
  for (U64& address : addresses) address += offset;
  return addresses;
}

// The memory type and the order of a load, a store or an atomic.
struct Transfer {
  const Type* type;
  U64 offset = 0;
  Space space;
  U8 count = 1;  // of vector elements
  bool strong = false;
  MemoryOrder order = {};

  U32 bytes() const { return count * type->bytes(); }
  Access access(Warp& warp, Access::Effect effect, Operand base, Mask lanes) const;
};

Transfer take_transfer(Decoder& decoder);

// Cache hints change no result. One of them comes with a last operand, so call this after the others are taken.
void skip_cache_hints(Decoder& decoder);

}  // namespace kernelgen::sim
