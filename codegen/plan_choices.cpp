#include "codegen/plan_choices.h"

#include <bit>

#include "support/format.h"

namespace kernelgen {
namespace {

std::int64_t power_of_four_from(std::int64_t size) {
  if (size <= 1) return size;
  const int bits = std::bit_width(static_cast<std::uint64_t>(size - 1));
  return std::int64_t{1} << (bits + bits % 2);
}

}  // namespace

SizeBucket SizeBucket::of(std::int64_t tokens, std::int64_t sequences, std::int64_t longest_query,
                          std::int64_t longest_keys) {
  return {power_of_four_from(tokens), power_of_four_from(sequences), power_of_four_from(longest_query),
          power_of_four_from(longest_keys)};
}

std::string SizeBucket::text() const {
  const std::string sizes = formatted("tokens<={},batch<={},q<={}", tokens, sequences, longest_query);
  return longest_keys == 0 ? sizes : formatted("{},kv<={}", sizes, longest_keys);
}

}  // namespace kernelgen
