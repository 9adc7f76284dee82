#include "support/hash.h"

#include <llvm/Support/BLAKE3.h>
#include <llvm/Support/xxhash.h>

#include "support/format.h"

namespace kernelgen {
namespace {

llvm::ArrayRef<std::uint8_t> as_array(const void* data, std::size_t size) {
  return {static_cast<const std::uint8_t*>(data), size};
}

}  // namespace

std::string Digest::hex() const {
  std::string text;
  for (const std::uint8_t byte : bytes) text += formatted("{:02x}", byte);
  return text;
}

Digest digest_of(std::span<const std::string_view> parts) {
  llvm::BLAKE3 hasher;
  for (const std::string_view part : parts) {
    const std::uint64_t length = part.size();
    hasher.update(as_array(&length, sizeof length));
    hasher.update(as_array(part.data(), part.size()));
  }
  return Digest{hasher.final<sizeof(Digest::bytes)>()};
}

std::uint64_t quick_hash(std::string_view bytes) { return llvm::xxh3_64bits(as_array(bytes.data(), bytes.size())); }

}  // namespace kernelgen
