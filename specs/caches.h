// What an operator keeps between calls. It declares this, so that the KV pool can allocate it and check calls.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace kernelgen {

// How long a cache's entries are kept. The default is for as long as their sequence.
struct Retention {
  bool recurrent = false;   // a sequence has one entry, a state that each step overwrites
  std::int64_t window = 0;  // or else only this many of its last tokens are read

  // The first position that the token after `length` others sees.
  std::int64_t first_read(std::int64_t length) const {
    return window == 0 || length < window ? 0 : length - window + 1;
  }

  bool operator==(const Retention&) const = default;
};

// The spec field, if any, that changes what a cache's bytes mean but not its shape.
struct Convention {
  std::string_view field;
  int value = 0;

  bool operator==(const Convention&) const = default;
};

struct Caches {
  std::vector<std::string_view> tensors;  // of the signature; their first dimension counts entries
  std::optional<int> page_size;           // the tokens of an entry, if the operator counts them
  Retention retention;
  Convention convention;
  std::int64_t checkpoint_tokens = 0;  // if a call can also keep a recurrent state after every so many tokens
  bool looks_ahead = false;            // whether a token's output may depend on what follows it
};

}  // namespace kernelgen
