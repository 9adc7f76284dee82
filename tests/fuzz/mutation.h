#pragma once

#include <algorithm>
#include <random>
#include <string>

namespace kernelgen {

// One random edit: a bit flipped, or a run of bytes filled, removed, repeated or cut off with all after it.
inline std::string mutated(std::string bytes, std::mt19937& random) {
  if (bytes.empty()) return "?";
  const std::size_t at = random() % bytes.size();
  const std::size_t count = std::min<std::size_t>(1 + random() % 8, bytes.size() - at);
  switch (random() % 6) {
    case 0:
      return bytes.substr(0, at);
    case 1:
      return bytes.erase(at, count);
    case 2:
      return bytes.insert(at, bytes.substr(at, count));
    case 3:
      return bytes.replace(at, count, count, random() % 2 == 0 ? '\0' : '\xff');
    default:
      bytes[at] = static_cast<char>(bytes[at] ^ (1 << random() % 8));
      return bytes;
  }
}

}  // namespace kernelgen
