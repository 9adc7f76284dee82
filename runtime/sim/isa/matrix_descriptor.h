#pragma once

#include <span>

#include "runtime/sim/lanes.h"

namespace kernelgen::sim {

// Fills `offsets` with the places in shared memory of a wgmma operand's 16-byte rows: for each 8 of M or N, and for
// each half of K, the 8 rows of that core matrix. A row runs along K or, if transposed, along M or N.
void locate_matrix(U64 descriptor, bool transposed, std::size_t shared_bytes, std::span<U32> offsets);

}  // namespace kernelgen::sim
