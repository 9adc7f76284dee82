// The host includes this file too.
#pragma once

#include "primitives/integers.cuh"

namespace kg {

// The driver's description of a tensor for the copy engine (TMA). Only the driver may change it, and a kernel must use
// it where it lies in its __grid_constant__ argument.
struct alignas(128) TensorMap {
  u64 opaque[16];
};

}  // namespace kg
