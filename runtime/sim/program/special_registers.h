#pragma once

#include <string_view>

#include "runtime/sim/lanes.h"

namespace kernelgen::sim {

using Extent = std::array<U32, 3>;

inline U64 volume(const Extent& extent) { return U64{extent[0]} * extent[1] * extent[2]; }

// The position of the `index`th element, x first.
inline Extent coordinates(U64 index, const Extent& extent) {
  return {static_cast<U32>(index % extent[0]), static_cast<U32>(index / extent[0] % extent[1]),
          static_cast<U32>(index / extent[0] / extent[1])};
}

struct LaunchShape {
  Extent grid;
  Extent block;
  U32 dynamic_shared_bytes;
};

// A register such as %tid.x. Exactly one of the functions is set.
struct SpecialRegister {
  std::string_view name;
  U32 (*of_thread)(const LaunchShape& shape, U32 thread) = nullptr;
  U32 (*of_block)(const Extent& block) = nullptr;
};

// Null if there is none of that name.
const SpecialRegister* find_special_register(std::string_view name);

}  // namespace kernelgen::sim
