#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

namespace kernelgen {

// 160 bits of BLAKE3: enough to name content with no fear of a collision.
struct Digest {
  std::array<std::uint8_t, 20> bytes{};

  std::string hex() const;
  auto operator<=>(const Digest&) const = default;
};

// Each part's length is hashed too, so moving a byte from one part to the next changes the digest.
Digest digest_of(std::span<const std::string_view> parts);
inline Digest digest_of(std::initializer_list<std::string_view> parts) {
  return digest_of(std::span(parts.begin(), parts.size()));
}

// xxh3, for checksums and hash tables; never an identity.
std::uint64_t quick_hash(std::string_view bytes);

}  // namespace kernelgen
