#pragma once

#include <kernelgen/kernelgen.h>

#include <optional>

#include "specs/dtype.h"

namespace kernelgen {

// Nullopt for a type that no operator takes.
inline std::optional<DType> dtype_from_dlpack(kernelgen_dtype given) {
  for (const DTypeInfo& info : kDTypes) {
    if (given.code == info.dlpack_code && given.bits == 8 * info.bytes && given.lanes == 1) return info.dtype;
  }
  return std::nullopt;
}

}  // namespace kernelgen
