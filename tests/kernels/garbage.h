#pragma once

#include <array>
#include <cstdint>
#include <limits>

#include "tools/harness/random.h"

namespace kernelgen {

// Replaces some of an index tensor's values with extreme, arbitrary or nearly right ones.
inline void spoil(harness::HostTensor& tensor, harness::Random& random) {
  constexpr std::int64_t kMost = std::numeric_limits<std::int32_t>::max();
  for (auto left = random.integer(1, 3); left > 0; --left) {
    const std::int64_t index = random.integer(0, tensor.element_count() - 1);
    const std::array<std::int64_t, 7> values = {-1,
                                                kMost,
                                                -kMost - 1,
                                                random.integer(-kMost, kMost),
                                                random.integer(0, 40),
                                                random.integer(0, 400),
                                                tensor.get_integer(index) % 1000 + 1};
    tensor.set(index, values[random.integer(0, values.size() - 1)]);
  }
}

}  // namespace kernelgen
