#pragma once

#include "specs/signature.h"

namespace kernelgen {

// Kernels count tokens, rows and keys in 32 bits, with room to round up to a tile.
inline constexpr std::int64_t kMaxCount = (std::int64_t{1} << 31) - (1 << 16);

// Refuses, by name, the first tensor whose type, sizes or strides do not fit the signature.
void check_shape(const CallView& call);

}  // namespace kernelgen
