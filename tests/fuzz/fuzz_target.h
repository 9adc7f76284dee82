#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "support/error.h"

namespace kernelgen::fuzz {

struct FuzzTarget {
  // Sound inputs to start from.
  std::vector<std::string> seeds;
  // Tells whether the reader took the bytes, and throws if it broke a promise.
  bool (*check)(std::string_view bytes);
};

FuzzTarget bundle_target();
FuzzTarget config_target();
FuzzTarget kernel_target();
FuzzTarget manifest_target();
FuzzTarget safetensors_target();
FuzzTarget spec_target();
FuzzTarget table_target();
FuzzTarget tuning_target();

inline void require(bool holds, std::string_view promise) {
  if (!holds) fail(ErrorKind::kInternal, "broken promise: {}", promise);
}

// Nullopt if `read` refuses its input in the way that callers expect.
template <class Read>
auto unless_refused(Read read) -> std::optional<decltype(read())> {
  try {
    return read();
  } catch (const Error& error) {
    require(error.kind() == ErrorKind::kBadInput || error.kind() == ErrorKind::kIo, "a refusal blames the input");
    return std::nullopt;
  }
}

}  // namespace kernelgen::fuzz
