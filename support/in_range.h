#pragma once

#include <cstdint>
#include <string_view>

#include "support/error.h"

namespace kernelgen {

// Returns the value, or refuses it by name. Both ends are included.
inline std::int64_t in_range(std::string_view name, std::int64_t value, std::int64_t least, std::int64_t most) {
  if (value < least || value > most) refuse("{} is {}, but must be from {} to {}", name, value, least, most);
  return value;
}

}  // namespace kernelgen
