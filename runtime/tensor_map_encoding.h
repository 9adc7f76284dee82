#pragma once

#include "codegen/tensor_map.h"
#include "runtime/driver/driver.h"

namespace kernelgen {

// For a describable shape, and an address aligned to kMappedAlignment.
CUresult encode_tensor_map(const Driver& driver, CUtensorMap* map, void* address, const TensorMapShape& shape);

}  // namespace kernelgen
