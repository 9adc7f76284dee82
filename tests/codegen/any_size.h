#pragma once

#include <cstdint>
#include <random>

namespace kernelgen {

// From 1 to 2^bits, with every order of magnitude as likely as any other.
inline std::int64_t any_size(std::mt19937_64& random, int bits) {
  const std::uint64_t most = std::uint64_t{1} << random() % (bits + 1);
  return static_cast<std::int64_t>(1 + random() % most);
}

}  // namespace kernelgen
